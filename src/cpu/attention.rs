//! Attention: the dot products with the keys, then the softmax, then the sum of the values.

use std::ops::Range;

use rayon::iter::IndexedParallelIterator;
use rayon::slice::ParallelSliceMut;
use smallvec::SmallVec;

use super::fast::{self, Panel, Product};
use super::matmul::exact_dot;
use super::memory::zeroed;
use super::rows::maximum;
use super::view::View;
use super::{Call, parallel};
use crate::error::Result;
use crate::graph::expr::Real;
use crate::graph::ir::Role;
use crate::options::Precision;

/// The score of a key that a head does not see.
const HIDDEN: f32 = f32::NEG_INFINITY;

/// The cells that the fast kernels take at a time: few enough to stay in the cache for every head.
const PANEL: usize = 64;

pub(super) struct Attention<'a> {
    query: View<'a>,
    keys: View<'a>,
    values: View<'a>,
    ranges: Option<View<'a>>,
    mask: Option<View<'a>>,
    sinks: Option<View<'a>>,
    is_exact: bool,
    scale: f32,
    soft_cap: Option<f32>,
}

/// Heads of one query that share a key head, and the keys in its range.
struct Task {
    /// Rows of the query, the mask and the output.
    heads: Range<usize>,
    group: usize,
    cells: Range<usize>,
}

impl<'a> Attention<'a> {
    pub fn new(call: &Call<'a>, precision: Precision, scale: Real, soft_cap: Option<Real>) -> Self {
        Self {
            query: call.view(Role::Query),
            keys: call.view(Role::Keys),
            values: call.view(Role::Values),
            ranges: call.optional(Role::Ranges),
            mask: call.optional(Role::Mask),
            sinks: call.optional(Role::Sinks),
            is_exact: precision == Precision::Exact,
            scale: scale.get(),
            soft_cap: soft_cap.map(Real::get),
        }
    }

    pub fn run(&self, out: &mut [f32], log_sums: Option<&mut [f32]>) -> Result<()> {
        let mut unwanted = zeroed(if log_sums.is_some() { 0 } else { self.query.shape.rows() })?;
        let log_sums = log_sums.unwrap_or(&mut unwanted);
        let (tokens, groups) = (self.query.shape[0], self.keys.shape[1]);
        let (group_size, width) = (self.query.shape[1] / groups, self.values.shape[2]);
        // A group's heads go together to share what they read, unless that leaves threads idle.
        let heads = if tokens * groups < 2 * rayon::current_num_threads() { 1 } else { group_size };
        let longest = (0..tokens).map(|token| self.cells(token).len()).max().unwrap_or(0);

        let tasks = out.par_chunks_mut(heads * width).zip(log_sums.par_chunks_mut(heads));
        let cost = longest * heads * if self.is_exact { width } else { width.div_ceil(6) };
        parallel::for_each(tasks, cost, heads * longest, |number, (out, log_sums), scores| {
            let query_group = number * heads / group_size;
            let task = Task {
                heads: number * heads..(number + 1) * heads,
                group: query_group % groups,
                cells: self.cells(query_group / groups),
            };
            self.attend(&task, &mut scores[..heads * task.cells.len()], out, log_sums)
        })
    }

    fn cells(&self, token: usize) -> Range<usize> {
        let count = self.keys.shape[0];
        let Some(ranges) = &self.ranges else { return 0..count };
        let bound = |index| usize::try_from(ranges.int(index)).unwrap_or(0).min(count);
        bound(2 * token)..bound(2 * token + 1)
    }

    /// `scores` has a row for each head, with a column for each cell.
    fn attend(
        &self,
        task: &Task,
        scores: &mut [f32],
        out: &mut [f32],
        log_sums: &mut [f32],
    ) -> Result<()> {
        let depth = self.query.shape[2];
        let mut queries = zeroed(task.heads.len() * depth)?;
        self.query.read(task.heads.start * depth, &mut queries);
        let dot_keys = if self.is_exact { Self::dot_keys } else { Self::dot_keys_fast };
        dot_keys(self, task, &queries, scores)?;

        let len = task.cells.len();
        let mut mask = zeroed(len)?;
        for (i, head) in task.heads.clone().enumerate() {
            if let Some(view) = self.mask.as_ref().filter(|_| len > 0) {
                view.read(head * self.keys.shape[0] + task.cells.start, &mut mask);
            }
            log_sums[i] = self.weigh(head, &mask, &mut scores[i * len..][..len]);
        }

        let sum_values = if self.is_exact { Self::sum_values } else { Self::sum_values_fast };
        sum_values(self, task, scores, out)
    }

    fn dot_keys(&self, task: &Task, queries: &[f32], scores: &mut [f32]) -> Result<()> {
        let (groups, depth) = (self.keys.shape[1], self.keys.shape[2]);
        let mut key = zeroed(depth)?;
        for (column, cell) in task.cells.clone().enumerate() {
            self.keys.read_row(cell * groups + task.group, &mut key);
            for (head, query) in queries.chunks(depth).enumerate() {
                scores[head * task.cells.len() + column] = exact_dot(query, &key) as f32;
            }
        }
        Ok(())
    }

    /// Turns a head's dot products into the weights of the values, leaving `HIDDEN` where it sees
    /// none. Returns the logarithm of the softmax's denominator.
    fn weigh(&self, head: usize, mask: &[f32], scores: &mut [f32]) -> f32 {
        for (score, &mask) in scores.iter_mut().zip(mask) {
            let scaled = *score * self.scale;
            let capped = self.soft_cap.map_or(scaled, |cap| cap * (scaled / cap).tanh());
            *score = if mask == HIDDEN { HIDDEN } else { capped + mask };
        }
        let mut sink = [HIDDEN];
        if let Some(sinks) = &self.sinks {
            sinks.read(head % self.query.shape[1], &mut sink);
        }
        let most = maximum(&[maximum(scores), sink[0]]);
        if most == HIDDEN {
            return HIDDEN;
        }
        let mut total = f64::from((sink[0] - most).exp());
        for score in scores.iter_mut().filter(|score| **score != HIDDEN) {
            *score = (*score - most).exp();
            total += f64::from(*score);
        }
        let total = total as f32;
        scores.iter_mut().for_each(|weight| *weight /= if *weight == HIDDEN { 1.0 } else { total });
        most + total.ln()
    }

    fn sum_values(&self, task: &Task, weights: &[f32], out: &mut [f32]) -> Result<()> {
        let (groups, width) = (self.values.shape[1], self.values.shape[2]);
        let (mut sums, mut value) = (zeroed::<f64>(out.len())?, zeroed(width)?);
        for (column, cell) in task.cells.clone().enumerate() {
            self.values.read_row(cell * groups + task.group, &mut value);
            for (head, sums) in sums.chunks_mut(width).enumerate() {
                let weight = weights[head * task.cells.len() + column];
                if weight != HIDDEN {
                    for (sum, &x) in sums.iter_mut().zip(&value) {
                        *sum += f64::from(weight) * f64::from(x);
                    }
                }
            }
        }
        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum as f32);
        Ok(())
    }

    fn dot_keys_fast(&self, task: &Task, queries: &[f32], scores: &mut [f32]) -> Result<()> {
        let (len, depth) = (task.cells.len(), self.keys.shape[2]);
        for_panels(&self.keys, task, |columns, keys| {
            let heads = queries.chunks(depth).zip(scores.chunks_mut(len));
            let mut products: SmallVec<[_; 8]> = heads
                .map(|(input, row)| Product { input, out: &mut row[columns.clone()] })
                .collect();
            fast::multiply(keys, &mut products);
        })
    }

    fn sum_values_fast(&self, task: &Task, weights: &[f32], out: &mut [f32]) -> Result<()> {
        let (len, width) = (task.cells.len(), self.values.shape[2]);
        out.fill(0.0);
        for_panels(&self.values, task, |columns, values| {
            for (weights, sums) in weights.chunks(len).zip(out.chunks_mut(width)) {
                fast::add_rows(values, &weights[columns.clone()], sums);
            }
        })
    }
}

/// Visits a task's keys or values, with their positions among its cells.
fn for_panels(
    cache: &View<'_>,
    task: &Task,
    mut visit: impl FnMut(Range<usize>, Panel<'_>),
) -> Result<()> {
    let len = task.cells.len();
    let mut scratch = zeroed(PANEL.min(len) * cache.float_panel_scratch())?;
    for start in (0..len).step_by(PANEL) {
        let first = (task.cells.start + start) * cache.shape[1] + task.group;
        let rows = PANEL.min(len - start);
        visit(start..start + rows, cache.float_panel(first, 0, rows, &mut scratch));
    }
    Ok(())
}
