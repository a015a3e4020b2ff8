//! Building a graph: [`Graph`], [`Tensor`], the IR, and the primitives that it is made of.

mod attention;
mod boolean;
mod builder;
mod checked;
mod checks;
mod composite;
mod elementwise;
pub(crate) mod expr;
mod flags;
pub(crate) mod func;
mod grad;
pub(crate) mod ir;
pub(crate) mod layout;
pub(crate) mod prim;
mod recurrent;
mod state;
mod tensor;
mod view;

pub use attention::Attention;
pub use builder::{Graph, Tensor};
pub(crate) use checked::{Checked, require};
pub use elementwise::IntoTensor;
pub(crate) use elementwise::sealed::Term;
pub use prim::{CustomOp, Pairing, Scalar};
pub use recurrent::Recurrence;
pub(crate) use recurrent::Update;
