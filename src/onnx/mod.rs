//! Runs ONNX models as they are published.
//!
//! ```no_run
//! use vkgraph::{Device, onnx};
//!
//! let mut model = onnx::Model::open("model.onnx")?.load(&Device::best()?)?;
//! model.set("input_ids", [1, 3], &[101_i64, 7592, 102])?;
//! model.compute()?;
//! let states = model.get::<f32>("last_hidden_state")?;
//! # Ok::<(), vkgraph::Error>(())
//! ```

mod array;
mod builder;
mod call;
mod file;
mod model;
mod node;
mod ops;
mod run;
mod value;

pub use file::{Dimension, Port};
pub use model::Model;
pub use ops::table as operators;
pub use run::Session;

/// Returns an [`Error::Invalid`](crate::Error::Invalid) unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}

/// Returns an [`Error::Unsupported`](crate::Error::Unsupported) that names the thing.
macro_rules! refuse {
    ($($thing:tt)+) => {
        return Err($crate::Error::Unsupported(format!("{} is not supported", format!($($thing)+))))
    };
}

use {ensure, refuse};
