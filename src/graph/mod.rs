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
mod int64;
pub(crate) mod ir;
pub(crate) mod layout;
pub(crate) mod prim;
mod recurrent;
mod state;
mod tensor;
mod term;
mod view;

pub use attention::Attention;
pub use builder::{Graph, Tensor};
pub(crate) use checked::{Checked, require};
pub use prim::{CustomOp, Pairing, Scalar};
pub use recurrent::Recurrence;
pub(crate) use recurrent::Update;
pub use term::IntoTensor;
pub(crate) use term::Term;
