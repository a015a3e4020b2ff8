//! Runs a model in stages.
//!
//! A stage is traced: its nodes are translated in order into one [`Graph`](crate::Graph), and those
//! that read only known values are folded on the host. A node that needs a value which the device
//! computes, such as a size, is left for a later stage with all that depends on it. So a stage ends
//! only when nothing else can be done, and its one read-back serves all that waited.

mod control;
mod folding;
mod heap;
mod patterns;
mod session;
mod stage;
mod task;
mod trace;

pub use session::Session;
