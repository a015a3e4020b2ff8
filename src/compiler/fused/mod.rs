//! The fused IR. A node is what one kernel does: a prologue, a primitive as its core, an epilogue,
//! and a write to its own value or to state.

mod node;
mod verify;

pub(crate) use node::{Fused, HeadRope, Ir, Node, Routing, Score, Tail, Weighting, unfused};
