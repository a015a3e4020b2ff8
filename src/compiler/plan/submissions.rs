//! Cuts work into submissions that are bounded in time.
//!
//! [`Cutter`] makes every such cut: the plan's segments, from estimates, and the finer submissions
//! that the watchdog asks for, from measurements.

use std::ops::Range;

use super::data::{Binding, Dispatch, Segment};
use crate::compiler::lower::{Cost, Launch};
use crate::limits::Limits;
use crate::options::Options;

/// A range of the workgroups of one of the plan's dispatches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub dispatch: usize,
    pub groups: Range<u32>,
    pub grid: [u32; 3],
}

/// The work of one command buffer: all or part of a segment.
#[derive(Clone, Debug, Default)]
pub(crate) struct Submission {
    pub pieces: Vec<Piece>,
    pub(super) expected_ms: f64,
    /// The bound that it was cut for. A piece that cannot be divided may exceed it.
    pub(super) max_ms: f64,
}

/// Fills submissions with dispatches, in order.
pub(super) struct Cutter<F> {
    /// The time limit of each submission, by its number.
    max_ms: F,
    max_pieces: usize,
    /// A range of at most this many workgroups is never divided.
    indivisible: u32,
    /// `Limits::max_workgroups`.
    max_extent: u32,
    closed: Vec<Submission>,
    open: Submission,
}

impl<F: Fn(usize) -> f64> Cutter<F> {
    pub fn new(max_ms: F, max_pieces: usize, indivisible: u32, max_extent: u32) -> Self {
        let (closed, open) = Default::default();
        Self { max_ms, max_pieces, indivisible, max_extent, closed, open }
    }

    /// Adds workgroups that take `ms` in all. If they do not fit in the open submission they start
    /// another, and if they do not fit in that either they are spread evenly over several.
    pub fn add(&mut self, dispatch: usize, mut groups: Range<u32>, ms: f64) {
        let all = groups.len() as f64;
        let time = |count: u32| ms * (f64::from(count) / all);
        while !groups.is_empty() {
            let left = groups.end - groups.start;
            if self.open.pieces.len() == self.max_pieces
                || self.open.expected_ms + time(left) > self.max_ms()
            {
                self.close();
            }
            let most = ((self.max_ms() / time(1)) as u32).max(self.indivisible);
            let count = even_share(left, most);
            let (start, grid) = (groups.start, grid(count, self.max_extent));
            groups.start += count;
            self.open.pieces.push(Piece { dispatch, groups: start..groups.start, grid });
            self.open.expected_ms += time(count);
            if !groups.is_empty() {
                self.close();
            }
        }
    }

    /// Ends the open submission, unless it is empty.
    pub fn close(&mut self) {
        if !self.open.pieces.is_empty() {
            self.open.max_ms = self.max_ms();
            self.closed.push(std::mem::take(&mut self.open));
        }
    }

    pub fn finish(mut self) -> Vec<Submission> {
        self.close();
        self.closed
    }

    fn max_ms(&self) -> f64 {
        (self.max_ms)(self.closed.len())
    }
}

pub(super) fn estimated_ms(cost: Cost, limits: &Limits) -> f64 {
    1e3 * (cost.flops / limits.flops_per_second).max(cost.bytes / limits.bytes_per_second)
}

/// The dispatches of one launch: several if it is too long for a segment or too large for a grid.
pub(super) fn dispatches<'a>(
    launch: &'a Launch,
    bindings: Vec<Binding>,
    limits: &'a Limits,
    options: &Options,
) -> impl Iterator<Item = Dispatch> + 'a {
    let in_time =
        f64::from(launch.groups) * options.max_segment_ms / estimated_ms(launch.cost, limits);
    let most = (in_time as u32).clamp(1, limits.max_workgroups.saturating_pow(3));
    let each = even_share(launch.groups, most);
    let starts = (0..launch.groups).step_by(each as usize);
    std::iter::repeat_n(bindings, starts.len()).zip(starts).map(move |(bindings, start)| {
        let count = each.min(launch.groups - start);
        let share = f64::from(count) / f64::from(launch.groups);
        Dispatch {
            label: launch.label.clone(),
            fusions: launch.fusions.clone(),
            pipeline: launch.pipeline,
            bindings,
            groups: start..start + count,
            grid: grid(count, limits.max_workgroups),
            barrier: false,
            cost: Cost { flops: launch.cost.flops * share, bytes: launch.cost.bytes * share },
            tunable: launch.tunable.clone(),
        }
    })
}

/// A grid of at least `count` workgroups, with few to spare.
fn grid(count: u32, max_extent: u32) -> [u32; 3] {
    let z = count.div_ceil(max_extent).div_ceil(max_extent);
    let y = count.div_ceil(z).div_ceil(max_extent);
    [count.div_ceil(y * z), y, z]
}

/// The size of the parts when `count` is divided into the fewest parts of at most `most`.
fn even_share(count: u32, most: u32) -> u32 {
    count.div_ceil(count.div_ceil(most))
}

/// The plan's segments. Each holds whole dispatches, which [`dispatches`] made short enough.
pub(super) fn segments(
    dispatches: &[Dispatch],
    limits: &Limits,
    options: &Options,
) -> Vec<Segment> {
    let max_ms = |_| options.max_segment_ms;
    let mut cutter =
        Cutter::new(max_ms, options.max_segment_dispatches, u32::MAX, limits.max_workgroups);
    for (index, Dispatch { groups, cost, .. }) in dispatches.iter().enumerate() {
        cutter.add(index, groups.clone(), estimated_ms(*cost, limits));
    }
    let segment = |Submission { pieces, expected_ms, .. }| Segment {
        dispatches: pieces[0].dispatch..pieces[0].dispatch + pieces.len(),
        estimated_ms: expected_ms,
    };
    cutter.finish().into_iter().map(segment).collect()
}
