//! Graph-to-graph passes. Each keeps the nodes in program order, and in a debug build is
//! followed by its IR's verifier.

mod elementwise;
mod engine;
mod fuse;
mod inline;
mod matmul;
mod norm;
pub(crate) mod partition;
mod routing;
mod selection;
mod simplify;
mod sinkhorn;
#[cfg(test)]
mod tests;

pub(crate) use fuse::fuse;
pub(crate) use simplify::simplify;
