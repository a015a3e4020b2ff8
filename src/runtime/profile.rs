//! Where a run's time went.

use std::time::Duration;

/// The GPU's own timing of one run, with a barrier after every dispatch.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Profile {
    /// In the order of the plan.
    pub dispatches: Vec<DispatchTime>,
}

/// One dispatch of a [`Profile`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DispatchTime {
    /// The op, its shapes and the line that built it.
    pub label: String,
    /// The kernel's name.
    pub kernel: String,
    /// From the start of the first dispatch.
    pub start: Duration,
    /// Until it and its barrier were done.
    pub duration: Duration,
    /// The plan's estimate of its arithmetic.
    pub flops: f64,
    /// The plan's estimate of its memory traffic. What it reads more than once counts once, since a
    /// cache serves that.
    pub bytes: f64,
}
