//! The parts that architectures are made of. Each looks its weights up by their GGUF names,
//! checks their shapes, and adds ordinary ops to the graph.

mod attention;
mod dense;
mod ends;
mod experts;
mod hadamard;
mod images;
mod mtp;
mod recurrent;
mod rope;
mod scope;
mod yarn;

pub(super) use attention::SelfAttention;
pub(super) use dense::{geglu, swiglu};
pub(super) use rope::Sections;
pub(super) use scope::{Builder, Findings, Scope, is_same_shape};
