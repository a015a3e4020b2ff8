//! A plan that is ready to run on a device.

use std::sync::Arc;
use std::time::Instant;

use super::context::Context;
use super::linked::{Linked, Operands};
use super::pipelines::Pipelines;
use super::record::Recording;
use super::timestamps::{RunTimes, Timing};
use crate::compiler::plan::{Plan, Watchdog};
use crate::error::Result;
use crate::limits::Limits;

/// Its methods are in `io.rs` and `submit.rs`.
pub(crate) struct Program {
    /// Declared first, because its command buffers must drop before what they use.
    pub(super) recording: Recording,
    pub(super) linked: Linked,
    pub(super) watchdog: Watchdog,
    /// The timing of the next run, unless it is profiled.
    pub(super) next_timing: Timing,
    /// Whether the watchdog's expected times have changed since the recording was made.
    pub(super) is_stale: bool,
    pub(super) in_flight: InFlight,
    /// Of the latest timed run.
    pub times: RunTimes,
}

/// How much of a run may be in flight.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum InFlight {
    Nothing,
    PartOfRun,
    /// With the time at which it began.
    WholeRun(Instant),
}

impl Program {
    pub fn new(
        context: &Arc<Context>,
        pipelines: &Pipelines,
        plan: Plan,
        operands: Operands,
        limits: &Limits,
    ) -> Result<Self> {
        let watchdog = Watchdog::new(&plan, limits);
        let is_cut = watchdog.submissions(&plan, None).len() > plan.segments.len();
        let linked = Linked::new(context, pipelines, plan, operands, limits)?;
        let mut next_timing = Timing::Off;
        if is_cut && context.adapter.timestamp_bits > 0 {
            linked.warm_up()?;
            next_timing = Timing::AsPlanned;
        }
        let recording = Recording::new(&linked, &watchdog, None, next_timing)?;
        context.check()?;
        let (is_stale, in_flight, times) = (false, InFlight::Nothing, RunTimes::default());
        Ok(Self { recording, linked, watchdog, next_timing, is_stale, in_flight, times })
    }

    pub fn plan(&self) -> &Plan {
        &self.linked.plan
    }
}
