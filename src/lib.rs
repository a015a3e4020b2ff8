//! A compute-graph executor on Vulkan.

mod dtype;
mod error;
mod files;
pub mod gguf;

pub use dtype::{DType, Element, Shape, TensorInfo};
pub use error::{Error, Result};
