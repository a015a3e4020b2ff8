//! The parts that architectures are made of. Each looks its weights up by their GGUF names,
//! checks their shapes, and adds ordinary ops to the graph.

mod attention;
mod cache;
mod compressed;
mod dense;
mod ends;
mod experts;
mod hadamard;
mod images;
mod latent;
mod mtp;
mod ngrams;
mod recurrent;
mod rope;
mod router;
mod scope;
mod sparse;
mod temperature;
mod yarn;

pub(super) use attention::{Gate, Norms, SelfAttention};
pub(super) use cache::WindowKind;
pub(super) use dense::{geglu, swiglu};
pub(super) use ends::soft_cap;
pub(super) use rope::Sections;
pub(super) use router::{Router, Scoring};
pub(super) use scope::{Builder, Findings, Scope, is_same_shape};
pub(super) use temperature::Temperature;
