//! The executors: each runs a compiled graph on one kind of device.

pub(crate) mod cpu;
pub(crate) mod memory_budget;
pub(crate) mod vulkan;
