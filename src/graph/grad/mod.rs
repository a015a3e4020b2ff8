//! Reverse-mode gradients. The backward pass is appended to the graph as ordinary ops, so it is
//! fused and planned with the rest.
//!
//! Each primitive's rule gives the gradient of each operand in that operand's shape, and `view`
//! carries it back to the value that the operand views.

mod backward;
mod gradients;
pub(super) mod view;

pub(super) use backward::{Backward, widened};
