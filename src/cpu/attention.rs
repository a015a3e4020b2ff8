//! Attention. A task is one query's heads that share a key head, so keys are decoded once for all.

use std::ops::Range;

use rayon::iter::IndexedParallelIterator;
use rayon::slice::ParallelSliceMut;

use super::matmul::exact_dot;
use super::memory::zeroed;
use super::rows::maximum;
use super::view::View;
use super::{Call, parallel};
use crate::error::Result;
use crate::graph::expr::Real;
use crate::graph::ir::Role;

/// The score of a key that a head does not see.
const HIDDEN: f32 = f32::NEG_INFINITY;

pub(super) struct Attention<'a> {
    query: View<'a>,
    keys: View<'a>,
    values: View<'a>,
    ranges: Option<View<'a>>,
    mask: Option<View<'a>>,
    sinks: Option<View<'a>>,
    scale: f32,
    soft_cap: Option<f32>,
}

/// One query's heads that share a key head, and the keys in its range.
struct Task {
    /// Rows of the query, the mask and the output.
    heads: Range<usize>,
    group: usize,
    cells: Range<usize>,
}

impl<'a> Attention<'a> {
    pub fn new(call: &Call<'a>, scale: Real, soft_cap: Option<Real>) -> Self {
        Self {
            query: call.view(Role::Query),
            keys: call.view(Role::Keys),
            values: call.view(Role::Values),
            ranges: call.optional(Role::Ranges),
            mask: call.optional(Role::Mask),
            sinks: call.optional(Role::Sinks),
            scale: scale.get(),
            soft_cap: soft_cap.map(Real::get),
        }
    }

    pub fn run(&self, out: &mut [f32], log_sums: Option<&mut [f32]>) -> Result<()> {
        let mut unwanted = zeroed(if log_sums.is_some() { 0 } else { self.query.shape.rows() })?;
        let log_sums = log_sums.unwrap_or(&mut unwanted);
        let (tokens, groups) = (self.query.shape[0], self.keys.shape[1]);
        let (heads, width) = (self.query.shape[1] / groups, self.values.shape[2]);
        let longest = (0..tokens).map(|token| self.cells(token).len()).max().unwrap_or(0);

        let tasks = out.par_chunks_mut(heads * width).zip(log_sums.par_chunks_mut(heads));
        let cost = longest * heads * width;
        parallel::for_each(tasks, cost, heads * longest, |number, (out, log_sums), scores| {
            let task = Task {
                heads: number * heads..(number + 1) * heads,
                group: number % groups,
                cells: self.cells(number / groups),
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
        self.dot_keys(task, scores)?;
        let len = task.cells.len();
        let mut mask = zeroed(len)?;
        for (i, head) in task.heads.clone().enumerate() {
            if let Some(view) = self.mask.as_ref().filter(|_| len > 0) {
                view.read(head * self.keys.shape[0] + task.cells.start, &mut mask);
            }
            log_sums[i] = self.weigh(head, &mask, &mut scores[i * len..][..len]);
        }
        self.sum_values(task, scores, out)
    }

    fn dot_keys(&self, task: &Task, scores: &mut [f32]) -> Result<()> {
        let (groups, depth) = (self.keys.shape[1], self.keys.shape[2]);
        let (mut queries, mut key) = (zeroed(task.heads.len() * depth)?, zeroed(depth)?);
        self.query.read(task.heads.start * depth, &mut queries);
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
}
