//! A back end for ggml, which loads it from `GGML_BACKEND_PATH`. It uses vkgraph's public API only.
//!
//! ```text
//! ggml's nodes ─► Split ─► Split of fixed sizes ─► Graph ─► Program
//!           describe   lengths              translate   stream
//! ```

#![deny(unsafe_code)]

#[allow(unsafe_code, reason = "it is the boundary to C")]
mod abi;
mod describe;
mod gpu;
mod lengths;
mod memory;
mod ops;
mod spills;
mod split;
mod stream;
mod support;
mod translate;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Returns [`vkgraph::Error::Unsupported`] with the message, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(vkgraph::Error::Unsupported(format!($($message)+)));
        }
    };
}
use require;

/// A panic in a graph or a transfer marks its GPU as failed, so poison tells nothing more.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
