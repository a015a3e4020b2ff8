//! Runs a [`Plan`](crate::Plan) on a Vulkan device. It knows no op.
//!
//! All work goes to one queue, and each submission starts with a barrier, so work happens in the
//! order submitted. Every object keeps the [`Context`] alive, and command buffers wait for their
//! submissions when dropped, so anything can be dropped at any time.

mod adapter;
mod allocator;
mod arena;
mod cache;
mod choice;
mod commands;
mod context;
mod disk_cache;
#[cfg(test)]
mod faults;
mod guards;
mod instance;
mod io;
mod linked;
mod loader;
mod maker;
mod memory;
mod mover;
mod pipelines;
mod program;
mod queue;
mod quota;
mod record;
mod sharing;
mod staging;
mod statistics;
mod submit;
mod tensors;
#[cfg(test)]
mod tests;
mod timestamps;
mod transfers;

pub(crate) use adapter::Adapter;
pub(crate) use arena::Arena;
pub(crate) use choice::by_preference;
pub(crate) use context::Context;
pub(crate) use instance::Instance;
pub(crate) use linked::Operands;
pub(crate) use memory::Region;
pub(crate) use mover::{Mover, STAGING_BYTES};
pub(crate) use pipelines::Pipelines;
pub(crate) use program::Program;
pub(crate) use queue::{HostQueue, Semaphores};
pub(crate) use statistics::Statistics;
pub(crate) use tensors::{ALIGNMENT, Tensors, footprint};
