//! What lowering produces.

use std::ops::Range;
use std::sync::Arc;

use crate::compiler::shader::{Module, Pipeline};
use crate::error::Error;
use crate::graph::ir::{Value, ValueType};

/// Far more than any model needs. A few nodes on huge views could otherwise exhaust the host.
pub(crate) const MAX_DISPATCHES: usize = 1 << 20;

/// The error for what passes [`MAX_DISPATCHES`].
pub(crate) fn too_much_work(label: std::fmt::Arguments<'_>) -> Error {
    Error::Unsupported(format!("{label} takes the plan past {MAX_DISPATCHES} dispatches"))
}

/// A graph's launches, in an order in which they can run one by one.
#[derive(Debug, Default)]
pub(crate) struct Lowered {
    pub launches: Vec<Launch>,
    pub modules: Vec<Module>,
    pub pipelines: Vec<Pipeline>,
    /// Values that lowering added. Their node numbers go on from the graph's.
    pub scratch: Vec<Scratch>,
    /// How many writes of state joined the launch before them.
    pub joint_writes: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Launch {
    /// The op, its shapes and the user's line.
    pub label: Arc<str>,
    /// The rules that made its node.
    pub fusions: Arc<[&'static str]>,
    pub pipeline: usize,
    /// One for each binding, in order.
    pub accesses: Vec<Access>,
    /// Workgroups never wait for each other, so any range of them can be dispatched alone.
    pub groups: u32,
    pub cost: Cost,
    pub tunable: Option<Tunable>,
}

#[derive(Clone, Debug)]
pub(crate) struct Access {
    pub value: Value,
    /// Starts on a multiple of `Limits::binding_alignment`, and ends on one of 16.
    pub bytes: Range<u64>,
    pub writes: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Scratch {
    pub of: ValueType,
    /// Whether it must be zero when the run starts.
    pub is_counter: bool,
}

/// The work of a launch: an upper bound where it depends on data.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Cost {
    pub flops: f64,
    pub bytes: f64,
}

/// The ways in which a launch could be done.
#[derive(Clone, Debug)]
pub(crate) struct Tunable {
    /// The kernel and problem size: a key of `Tuning`.
    pub key: Arc<str>,
    /// The variants that suit the device, the most promising first.
    pub variants: Arc<[String]>,
    /// Whether the launch only finishes the work of an earlier one, for some variants.
    pub is_follow_up: bool,
}
