//! A compute-graph executor on Vulkan.

mod dtype;
mod error;

pub use dtype::{DType, Element, Shape, TensorInfo};
pub use error::{Error, Result};
