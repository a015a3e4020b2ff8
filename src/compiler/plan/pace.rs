//! Keeps submissions within their bound on a device that is slower than the plan assumed.
//!
//! Until it has been timed, a program is taken to be many times slower than estimated. Its times
//! then cut the plan's segments further where they are too long, and dispatches into ranges of
//! their workgroups. No kernel changes, so no bit of a result does.
//!
//! The plan's own segments are never joined: an estimate is for the worst data, and a measurement
//! only for the data at hand.

use std::ops::Range;

use super::Plan;
use super::segments::{estimated_ms, grid};
use crate::limits::Limits;

/// How many times slower than estimated a program is assumed to be before it is timed.
const CAUTION: f64 = 16.0;

/// The submissions that a first run makes before any time can be known get this share of the bound.
const PROBE_SHARE: f64 = 1.0 / 8.0;
const PROBES: usize = 2;

/// Work may become this many times slower than measured, and still keep within the bound.
const HEADROOM: f64 = 2.0;

/// Some workgroups of one of the plan's dispatches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub dispatch: usize,
    pub groups: Range<u32>,
    pub grid: [u32; 3],
}

/// One submission: all or part of a segment of the plan.
#[derive(Clone, Debug, Default)]
pub(crate) struct Stint {
    pub pieces: Vec<Piece>,
    /// If it takes longer, the device is slower than was thought.
    allowance_ms: f64,
}

/// What is believed about a plan's speed on one device.
pub(crate) struct Pace {
    /// For each dispatch.
    estimated_ms: Vec<f64>,
    /// For each dispatch, with caution or headroom.
    expected_ms: Vec<f64>,
    /// The whole of the latest timed run.
    measured_ms: Option<f64>,
    /// Fewer workgroups leave cores idle, and take no less time.
    least_groups: u32,
    max_workgroups: u32,
}

impl Pace {
    pub fn new(plan: &Plan, limits: &Limits) -> Self {
        let estimates = plan.dispatches.iter().map(|dispatch| estimated_ms(dispatch.cost, limits));
        Self {
            estimated_ms: estimates.clone().collect(),
            expected_ms: estimates.map(|ms| CAUTION * ms).collect(),
            measured_ms: None,
            least_groups: limits.compute_units,
            max_workgroups: limits.max_workgroups,
        }
    }

    /// The submissions of a run, or of its rest from where a piece starts.
    pub fn cut(&self, plan: &Plan, from: Option<&Piece>) -> Vec<Stint> {
        let is_first = self.measured_ms.is_none() && from.is_none();
        let bound = |done: usize| {
            plan.max_segment_ms * if is_first && done < PROBES { PROBE_SHARE } else { 1.0 }
        };
        let (first_dispatch, first_group) =
            from.map_or((0, 0), |piece| (piece.dispatch, piece.groups.start));
        let mut stints = Vec::new();
        for segment in &plan.segments {
            // The submission that is being filled, and its expected time.
            let (mut pieces, mut ms) = (Vec::new(), 0.0);
            let close = |stints: &mut Vec<Stint>, pieces: &mut Vec<Piece>, ms: &mut f64| {
                let allowance_ms = bound(stints.len()).max(std::mem::take(ms));
                if !pieces.is_empty() {
                    stints.push(Stint { pieces: std::mem::take(pieces), allowance_ms });
                }
            };
            for dispatch in segment.dispatches.start.max(first_dispatch)..segment.dispatches.end {
                let mut rest = plan.dispatches[dispatch].groups.clone();
                let all = rest.len() as f64;
                let time = |count: usize| self.expected_ms[dispatch] * (count as f64 / all);
                if dispatch == first_dispatch {
                    rest.start = rest.start.max(first_group);
                }
                while !rest.is_empty() {
                    if ms + time(rest.len()) > bound(stints.len()) {
                        close(&mut stints, &mut pieces, &mut ms);
                    }
                    let most =
                        ((bound(stints.len()) / time(1)) as usize).max(self.least_groups as usize);
                    let count = rest.len().div_ceil(rest.len().div_ceil(most));
                    let groups = rest.start..rest.start + count as u32;
                    rest.start = groups.end;
                    pieces.push(self.piece(dispatch, groups));
                    ms += time(count);
                    if !rest.is_empty() {
                        close(&mut stints, &mut pieces, &mut ms);
                    }
                }
            }
            close(&mut stints, &mut pieces, &mut ms);
        }
        stints
    }

    fn piece(&self, dispatch: usize, groups: Range<u32>) -> Piece {
        Piece { dispatch, grid: grid(groups.len() as u32, self.max_workgroups), groups }
    }

    /// Takes the time of one submission while its run goes on. Returns whether the rest must be
    /// cut again. Good news waits for the end, as it may not hold for the rest.
    pub fn slow_down(&mut self, stint: &Stint, ms: f64) -> bool {
        let is_late = ms > stint.allowance_ms;
        if is_late {
            // One interruption by another process must not shred the run.
            let factor = (HEADROOM * ms / stint.allowance_ms).min(CAUTION);
            self.expected_ms.iter_mut().for_each(|expected| *expected *= factor);
        }
        is_late
    }

    /// Takes the time of a whole run, and of each piece. A dispatch is as slow as its slowest piece.
    pub fn learn<'a>(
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

    /// Whether a run of so many submissions, which was not timed and took `ms` by the host's clock,
    /// calls for a timed one: it is using up its headroom, or is cut finer than it needs.
    pub fn is_in_doubt(&self, plan: &Plan, stints: usize, ms: f64) -> bool {
        let measured = self.measured_ms.unwrap_or(0.0);
        let is_slower = ms > plan.max_segment_ms / HEADROOM && ms > 0.75 * HEADROOM * measured;
        let is_faster = stints > plan.segments.len() && ms < measured / HEADROOM;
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
        pace: Pace,
        slowness: f64,
    }

    impl Simulation {
        fn new(tokens: usize, slowness: f64) -> Self {
            let (graph, limits) = (Graph::new(), Limits::default());
            let weight = graph.weight(&TensorInfo::new("weight", DType::F16, [2048, 2048]));
            let x = graph.input("x", DType::F32, [tokens, 2048]);
            graph.output("y", (0..20).fold(x, |x, _| x.linear(weight)));
            let plan = Plan::new(&graph, &limits, &Options::default()).unwrap();
            Self { pace: Pace::new(&plan, &Limits { compute_units: 1, ..limits }), plan, slowness }
        }

        fn time(&self, piece: &Piece) -> f64 {
            let all = self.plan.dispatches[piece.dispatch].groups.len() as f64;
            self.slowness * self.pace.estimated_ms[piece.dispatch] * piece.groups.len() as f64 / all
        }

        /// Runs as `compute()` does, two submissions ahead. Returns the time of each.
        fn run(&mut self) -> Vec<f64> {
            let (mut done, mut times) = (Vec::<Piece>::new(), Vec::new());
            let mut stints = self.pace.cut(&self.plan, None);
            let mut index = 0;
            while index < stints.len() {
                if index >= 2 && self.pace.slow_down(&stints[index - 2], times[times.len() - 2]) {
                    (stints, index) = (self.pace.cut(&self.plan, stints[index].pieces.first()), 0);
                }
                times.push(stints[index].pieces.iter().map(|piece| self.time(piece)).sum());
                done.extend_from_slice(&stints[index].pieces);
                index += 1;
            }

            let groups = |piece: &Piece| {
                let dispatch = piece.dispatch;
                piece.groups.clone().map(move |group| (dispatch, group))
            };
            let planned = self.plan.dispatches.iter().enumerate();
            let planned =
                planned.flat_map(|(at, it)| groups(&self.pace.piece(at, it.groups.clone())));
            assert!(done.iter().flat_map(groups).eq(planned), "each workgroup runs once, in order");
            let pieces: Vec<_> = done.iter().map(|piece| (piece, self.time(piece))).collect();
            self.pace.learn(&self.plan, times.iter().sum(), pieces);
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
        let doubts = |factor: f64| {
            let ms = factor * times.iter().sum::<f64>();
            simulation.pace.is_in_doubt(&simulation.plan, times.len(), ms)
        };
        assert_eq!([0.4, 0.8, 1.3, 1.6].map(doubts), [true, false, false, true]);
    }
}
