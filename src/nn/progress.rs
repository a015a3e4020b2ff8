//! An optimizer's counts, which decide whether a run updates the parameters.

use super::module::{Kind, Module};
use crate::dtype::{DType, TensorInfo};
use crate::graph::Tensor;

/// The count of all runs.
pub(super) const RUNS: &str = "optimizer_runs";
/// The count of updates that were skipped because they were not finite.
pub(super) const SKIPS: &str = "optimizer_skips";
/// The count of runs that only accumulated their gradients.
pub(super) const WAITS: &str = "optimizer_waits";
/// The count of runs whose gradients are in the sums. It exists only where runs are accumulated.
pub(super) const PENDING: &str = "optimizer_pending";
/// The last part of the name of a parameter's sum of gradients.
pub(super) const ACCUMULATED: &str = "accumulated";

/// [`PENDING`] after loading a checkpoint that lacks it and [`WAITS`]. Both then follow from
/// [`RUNS`] and the period, and the sums in such a file are divided by the period.
pub(super) const UNKNOWN_PENDING: i32 = -1;

fn counter<'g>(module: &Module<'g>, name: &str) -> Tensor<'g> {
    module.declare(TensorInfo::new(module.full_name(name), DType::I32, []), Kind::Progress)
}

/// State in the shape of a parameter, which starts at zero.
pub(super) fn buffer<'g>(
    module: &Module<'g>,
    parameter: &str,
    suffix: &str,
    like: Tensor<'g>,
) -> Tensor<'g> {
    let info = TensorInfo::new(format!("{parameter}.{suffix}"), DType::F32, like.shape());
    module.declare(info, Kind::Progress)
}

/// Where this run stands among all runs.
pub(super) struct Progress<'a, 'g> {
    module: &'a Module<'g>,
    /// The updates that were due before this run, skipped or not.
    earlier_updates: Tensor<'g>,
    accumulation: Option<Accumulation<'g>>,
}

#[derive(Clone, Copy)]
struct Accumulation<'g> {
    /// The earlier runs whose gradients are in the sums.
    pending: Tensor<'g>,
    /// What the stored sums must be multiplied by.
    scale: Tensor<'g>,
    is_due: Tensor<'g>,
}

impl<'a, 'g> Progress<'a, 'g> {
    /// Counts this run. `period` runs make one update.
    pub fn new(module: &'a Module<'g>, period: i32) -> Self {
        let (runs, waits) = (counter(module, RUNS), counter(module, WAITS));
        let mut earlier_updates = runs - waits;
        let accumulation = (period > 1).then(|| {
            let stored = counter(module, PENDING);
            let is_unknown = stored.equals(UNKNOWN_PENDING);
            earlier_updates = is_unknown.select(runs.floor_div(period), earlier_updates);
            let pending = is_unknown.select(runs - earlier_updates * period, stored);
            // A checkpoint of a longer period can hold more runs than this period has.
            let is_due = pending.ge(period - 1);
            stored.assign(is_due.select(0, pending + 1));
            waits.assign(runs - earlier_updates + is_due.select(0, 1));
            Accumulation { pending, scale: is_unknown.select(period as f32, 1.0), is_due }
        });
        runs.assign(runs + 1);
        Self { module, earlier_updates, accumulation }
    }

    /// The mean of a parameter's gradients since the last update, this run's included.
    pub fn mean_gradient(&self, parameter: &str, gradient: Tensor<'g>) -> Tensor<'g> {
        let Some(Accumulation { pending, scale, .. }) = self.accumulation else { return gradient };
        let sum = buffer(self.module, parameter, ACCUMULATED, gradient);
        sum.assign(pending.select(sum * scale, 0.0) + gradient);
        sum / (pending + 1)
    }

    pub fn step(self, rate: Tensor<'g>, norm: Tensor<'g>) -> Step<'a, 'g> {
        let (skips, is_finite) = (counter(self.module, SKIPS), norm.is_finite() & rate.is_finite());
        let [updates, is_skipped] = [is_finite, !is_finite]
            .map(|it| self.accumulation.map_or(it, |accumulation| accumulation.is_due & it));
        let number = self.earlier_updates - skips + 1.0;
        skips.assign(skips + is_skipped.cast(DType::I32));
        Step { module: self.module, rate, number, updates }
    }
}

/// What the updates of all parameters have in common.
pub(super) struct Step<'a, 'g> {
    pub module: &'a Module<'g>,
    pub rate: Tensor<'g>,
    /// Counts the updates that were not skipped, from 1.
    pub number: Tensor<'g>,
    /// Whether this run makes an update.
    updates: Tensor<'g>,
}

impl<'g> Step<'_, 'g> {
    /// Writes `new` to `state` if this run makes an update.
    pub fn write(&self, state: Tensor<'g>, new: Tensor<'g>) {
        state.assign(self.updates.select(new, state));
    }
}
