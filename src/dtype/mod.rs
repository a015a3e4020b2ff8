//! Element types, block formats and shapes.

pub(crate) mod blocks;
mod element;
pub(crate) mod planar;
mod shape;
mod short_vec;
mod types;

pub use element::Element;
pub(crate) use element::read_elements;
pub(crate) use shape::{Axes, check_storable};
pub use shape::{Shape, TensorInfo};
pub(crate) use short_vec::ShortVec;
pub use types::DType;
