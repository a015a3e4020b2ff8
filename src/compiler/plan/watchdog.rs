//! Keeps submissions within `Options::max_segment_ms` on a device that is slower than estimated,
//! so that the driver does not reset it.
//!
//! Until a program has been timed, it is assumed to be many times slower than estimated. After
//! that its measured times say where the plan's segments must be cut further. Cutting changes no
//! kernel, so it changes no result.
//!
//! The plan's segments are never joined: an estimate holds for the worst data, and a measurement
//! only for the data that was measured.

use super::data::Plan;
use super::submissions::{Cutter, Piece, Submission, estimated_ms};
use crate::limits::Limits;

/// How many times slower than estimated a program is assumed to be before it is timed.
const ASSUMED_SLOWDOWN: f64 = 16.0;

/// A first run queues this many submissions before any time is known.
const PROBES: usize = 2;
/// The share of the time limit that each of them gets.
const PROBE_SHARE: f64 = 1.0 / 8.0;

/// Work may become this many times slower than measured, and still keep within the limit.
const HEADROOM: f64 = 2.0;

/// The expected times of a plan's dispatches on one device.
pub(crate) struct Watchdog {
    /// For each dispatch, from its cost.
    estimated_ms: Vec<f64>,
    /// For each dispatch, including `ASSUMED_SLOWDOWN` or `HEADROOM`.
    expected_ms: Vec<f64>,
    /// The total of the latest timed run.
    measured_ms: Option<f64>,
    /// A piece with fewer workgroups than this leaves cores idle, and takes no less time.
    compute_units: u32,
    max_workgroups: u32,
}

impl Watchdog {
    pub fn new(plan: &Plan, limits: &Limits) -> Self {
        let estimates = plan.dispatches.iter().map(|dispatch| estimated_ms(dispatch.cost, limits));
        Self {
            estimated_ms: estimates.clone().collect(),
            expected_ms: estimates.map(|ms| ASSUMED_SLOWDOWN * ms).collect(),
            measured_ms: None,
            compute_units: limits.compute_units,
            max_workgroups: limits.max_workgroups,
        }
    }

    /// The submissions of a whole run, or of the rest of a run from the start of a piece.
    pub fn submissions(&self, plan: &Plan, from: Option<&Piece>) -> Vec<Submission> {
        let probes = if self.measured_ms.is_none() && from.is_none() { PROBES } else { 0 };
        let max_ms = |index| plan.max_segment_ms * if index < probes { PROBE_SHARE } else { 1.0 };
        let mut cutter = Cutter::new(max_ms, usize::MAX, self.compute_units, self.max_workgroups);
        let (first_dispatch, first_group) =
            from.map_or((0, 0), |piece| (piece.dispatch, piece.groups.start));
        for segment in &plan.segments {
            for dispatch in segment.dispatches.start.max(first_dispatch)..segment.dispatches.end {
                let all = &plan.dispatches[dispatch].groups;
                let start = all.start.max(if dispatch == first_dispatch { first_group } else { 0 });
                let share = f64::from(all.end - start) / all.len() as f64;
                cutter.add(dispatch, start..all.end, self.expected_ms[dispatch] * share);
            }
            cutter.close();
        }
        cutter.finish()
    }

    /// Takes the time of one submission during its run. If it was late, this raises all expected
    /// times and returns `true`, and the rest of the run must be cut again. An early one changes
    /// nothing until [`Self::observe_run`], because later dispatches may not be as fast.
    pub fn observe_submission(&mut self, submission: &Submission, ms: f64) -> bool {
        let allowed_ms = submission.max_ms.max(submission.expected_ms);
        let is_late = ms > allowed_ms;
        if is_late {
            // The factor is capped, since the delay may be one interruption by another process.
            let factor = (HEADROOM * ms / allowed_ms).min(ASSUMED_SLOWDOWN);
            self.expected_ms.iter_mut().for_each(|expected| *expected *= factor);
        }
        is_late
    }

    /// Takes the time of a whole run, and of each piece. A dispatch's expected time is scaled up
    /// from its slowest piece.
    pub fn observe_run<'a>(
        &mut self,
        plan: &Plan,
        whole_ms: f64,
        times: impl IntoIterator<Item = (&'a Piece, f64)>,
    ) {
        self.expected_ms.clone_from(&self.estimated_ms);
        for (piece, ms) in times {
            let all = plan.dispatches[piece.dispatch].groups.len() as f64;
            let expected = &mut self.expected_ms[piece.dispatch];
            *expected = expected.max(HEADROOM * ms * all / piece.groups.len() as f64);
        }
        self.measured_ms = Some(whole_ms);
    }

    /// Whether the next run must be timed, given that an untimed one took `ms` by the host's
    /// clock. That is so if it used most of its headroom, or was cut finer than it needs.
    pub fn needs_timing(&self, plan: &Plan, submissions: usize, ms: f64) -> bool {
        let measured = self.measured_ms.unwrap_or(0.0);
        let is_slower = ms > plan.max_segment_ms / HEADROOM && ms > 0.75 * HEADROOM * measured;
        let is_faster = submissions > plan.segments.len() && ms < measured / HEADROOM;
        is_slower || is_faster
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dtype::{DType, TensorInfo};
    use crate::graph::Graph;
    use crate::options::Options;

    const BOUND: f64 = 100.0;

    /// A chain of products on a device that is `slowness` times slower than estimated.
    struct Simulation {
        plan: Plan,
        watchdog: Watchdog,
        slowness: f64,
    }

    impl Simulation {
        fn new(tokens: usize, slowness: f64) -> Self {
            let (graph, limits) = (Graph::new(), Limits::default());
            let weight = graph.weight(&TensorInfo::new("weight", DType::F16, [2048, 2048]));
            let x = graph.input("x", DType::F32, [tokens, 2048]);
            graph.output("y", (0..20).fold(x, |x, _| x.linear(weight)));
            let plan = Plan::new(&graph, &limits, &Options::default()).unwrap();
            Self {
                watchdog: Watchdog::new(&plan, &Limits { compute_units: 1, ..limits }),
                plan,
                slowness,
            }
        }

        fn time(&self, piece: &Piece) -> f64 {
            let all = self.plan.dispatches[piece.dispatch].groups.len() as f64;
            self.slowness * self.watchdog.estimated_ms[piece.dispatch] * piece.groups.len() as f64
                / all
        }

        /// Runs as `compute()` does, two submissions ahead. Returns the time of each.
        fn run(&mut self) -> Vec<f64> {
            let (mut done, mut times) = (Vec::<Piece>::new(), Vec::new());
            let mut submissions = self.watchdog.submissions(&self.plan, None);
            let mut index = 0;
            while index < submissions.len() {
                if index >= 2
                    && self
                        .watchdog
                        .observe_submission(&submissions[index - 2], times[times.len() - 2])
                {
                    (submissions, index) = (
                        self.watchdog.submissions(&self.plan, submissions[index].pieces.first()),
                        0,
                    );
                }
                times.push(submissions[index].pieces.iter().map(|piece| self.time(piece)).sum());
                done.extend_from_slice(&submissions[index].pieces);
                index += 1;
            }

            let ran =
                done.iter().flat_map(|it| it.groups.clone().map(|group| (it.dispatch, group)));
            let planned = self.plan.dispatches.iter().enumerate();
            let planned =
                planned.flat_map(|(at, it)| it.groups.clone().map(move |group| (at, group)));
            assert!(ran.eq(planned), "each workgroup runs once, in order");
            let pieces: Vec<_> = done.iter().map(|piece| (piece, self.time(piece))).collect();
            self.watchdog.observe_run(&self.plan, times.iter().sum(), pieces);
            times
        }
    }

    fn longest(times: &[f64]) -> f64 {
        times.iter().copied().fold(0.0, f64::max)
    }

    #[test]
    fn a_slow_device_keeps_within_the_bound_from_its_first_run() {
        for slowness in [0.1, 1.0, 7.0, 16.0, 30.0, 100.0] {
            let mut simulation = Simulation::new(512, slowness);
            let [first, second] = [(); 2].map(|()| simulation.run());
            assert!(longest(&first) <= BOUND, "{slowness}: {} ms", longest(&first));
            assert!(longest(&second) <= BOUND / HEADROOM * 1.001, "{slowness}: {second:?}");
            assert!(slowness < 1.0 || longest(&second) > BOUND / 8.0, "{slowness}: {second:?}");
        }
    }

    #[test]
    fn a_fast_device_gets_the_plans_own_segments_from_its_second_run() {
        for tokens in [1, 512] {
            let mut simulation = Simulation::new(tokens, 0.3);
            let planned = simulation.plan.segments.len();
            assert!(simulation.run().len() > planned);
            assert_eq!(simulation.run().len(), planned);
            assert_eq!(planned == 1, tokens == 1);
        }
    }

    #[test]
    fn a_change_of_speed_calls_for_another_timed_run() {
        let mut simulation = Simulation::new(512, 4.0);
        simulation.run();
        let times = simulation.run();
        let needs_timing = |factor: f64| {
            let ms = factor * times.iter().sum::<f64>();
            simulation.watchdog.needs_timing(&simulation.plan, times.len(), ms)
        };
        assert_eq!([0.4, 0.8, 1.3, 1.6].map(needs_timing), [true, false, false, true]);
    }
}
