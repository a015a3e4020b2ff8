//! Attention: the dot products with the keys, then the softmax, then the sum of the values.

use std::ops::Range;

use rayon::iter::IndexedParallelIterator;
use rayon::slice::ParallelSliceMut;
use smallvec::SmallVec;

use super::call::Call;
use super::elementwise::exponentiate;
use super::fast::{self, MAX_INPUTS, Panel, Product};
use super::matmul::exact_dot;
use super::memory::zeroed;
use super::parallel;
use super::rows::{maximum, sum_of};
use super::view::View;
use crate::error::Result;
use crate::graph::expr::Real;
use crate::graph::ir::Role;
use crate::graph::prim::{PAGE_UNIT, Scoring};
use crate::options::Precision;

/// The score of a key that a head does not see.
pub(super) const HIDDEN: f32 = f32::NEG_INFINITY;

/// The cells that the fast kernels take at a time: few enough to stay in the cache for every head.
const PANEL: usize = 64;
const _: () = assert!(PAGE_UNIT.is_multiple_of(PANEL));

/// From this many tokens on, the queries of neighbouring ones meet the keys together, about
/// `BLOCK_ROWS` at a time.
const MIN_TOKENS_IN_BLOCKS: usize = 64;
const BLOCK_ROWS: usize = 24;

/// What a query sees, and what becomes of its dot products. Rows and tokens count on through the
/// batches.
pub(super) struct Scores<'a> {
    pub tokens: usize,
    pub heads: usize,
    pub cells: usize,
    pub groups: usize,
    scoring: Scoring,
    ranges: Option<View<'a>>,
    mask: Option<View<'a>>,
    pages: Option<Pages<'a>>,
}

/// A table of pages, and the size of the pool that it picks from.
struct Pages<'a> {
    table: View<'a>,
    count: usize,
    len: usize,
}

impl<'a> Scores<'a> {
    pub fn new(call: &Call<'a>, scoring: Scoring) -> Self {
        let [[tokens, heads, _], [cells, groups, _]] =
            [Role::Query, Role::Keys].map(|role| call.node[role].shape().last_axes());
        let (ranges, mask) = (call.optional(Role::Ranges), call.optional(Role::Mask));
        let count = call.node[Role::Keys].shape()[0];
        let pages = call.optional(Role::Pages).map(|table| Pages { table, count, len: cells });
        let cells = cells * pages.as_ref().map_or(1, |pages| pages.table.shape[0]);
        Self { tokens, heads, cells, groups, scoring, ranges, mask, pages }
    }

    pub fn visible(&self, token: usize) -> Range<usize> {
        let Some(ranges) = &self.ranges else { return 0..self.cells };
        let bound = |index| usize::try_from(ranges.int(index)).unwrap_or(0).min(self.cells);
        bound(2 * token)..bound(2 * token + 1)
    }

    /// The row of the keys and values that a row of the queries reads at a cell, unless the
    /// cell's page is hidden.
    pub fn key_row(&self, row: usize, cell: usize) -> Option<usize> {
        let stored = match &self.pages {
            Some(Pages { table, count, len }) => table.id(cell / len, *count)? * len + cell % len,
            None => row / (self.tokens * self.heads) * self.cells + cell,
        };
        Some(stored * self.groups + row % self.heads / (self.heads / self.groups))
    }

    /// Leaves `out` as it is if there is no mask.
    pub fn read_mask(&self, row: usize, first_cell: usize, out: &mut [f32]) {
        if let Some(mask) = &self.mask {
            mask.read(row * self.cells + first_cell, out);
        }
    }

    pub fn slope(&self, row: usize) -> f32 {
        self.scoring.slopes.map_or(1.0, |slopes| slopes.of(row % self.heads))
    }

    pub fn capped(&self, dot: f32) -> f32 {
        let scaled = dot * self.scoring.scale.get();
        self.scoring.soft_cap.map(Real::get).map_or(scaled, |cap| cap * (scaled / cap).tanh())
    }
}

pub(super) struct Attention<'a> {
    query: View<'a>,
    keys: View<'a>,
    values: View<'a>,
    sinks: Option<View<'a>>,
    scores: Scores<'a>,
    precision: Precision,
}

/// Heads of one query that share a key head, and the keys in its range.
struct Task {
    /// Rows of the query, the mask and the output.
    heads: Range<usize>,
    cells: Range<usize>,
    /// The cells that are not in hidden pages.
    runs: Vec<Run>,
}

/// At most `PANEL` cells that follow each other in the cache.
struct Run {
    /// Their positions among the task's cells.
    columns: Range<usize>,
    /// The first one's row of the keys and values.
    first_key: usize,
}

impl Task {
    fn new(scores: &Scores<'_>, heads: Range<usize>) -> Self {
        Self::over(scores, scores.visible(heads.start / scores.heads), heads)
    }

    fn over(scores: &Scores<'_>, cells: Range<usize>, heads: Range<usize>) -> Self {
        // An aligned run lies in one page.
        let origin = if scores.pages.is_some() { cells.start / PANEL * PANEL } else { cells.start };
        let run = |base: usize| {
            let [first, end] = [base.max(cells.start), cells.end.min(base + PANEL)];
            let first_key = (first < end).then(|| scores.key_row(heads.start, first))??;
            Some(Run { columns: first - cells.start..end - cells.start, first_key })
        };
        let runs = (origin..cells.end).step_by(PANEL).filter_map(run).collect();
        Self { heads, cells, runs }
    }

    /// The column of each cell of the runs, and its row of the keys and values.
    fn keys(&self, groups: usize) -> impl Iterator<Item = (usize, usize)> {
        self.runs
            .iter()
            .flat_map(move |run| run.columns.clone().zip((run.first_key..).step_by(groups)))
    }
}

impl<'a> Attention<'a> {
    pub fn new(call: &Call<'a>, precision: Precision, scoring: Scoring) -> Self {
        Self {
            query: call.view(Role::Query),
            keys: call.view(Role::Keys),
            values: call.view(Role::Values),
            sinks: call.optional(Role::Sinks),
            scores: Scores::new(call, scoring),
            precision,
        }
    }

    fn is_exact(&self) -> bool {
        self.precision == Precision::Exact
    }

    pub fn run(&self, out: &mut [f32], statistics: Option<&mut [[f32; 2]]>) -> Result<()> {
        let mut unwanted = zeroed(if statistics.is_some() { 0 } else { self.query.shape.rows() })?;
        let statistics = statistics.unwrap_or(&mut unwanted);
        let Scores { heads: all_heads, groups, .. } = self.scores;
        let (tokens, width) = (self.query.shape.rows() / all_heads, self.values.shape.row_len());
        let longest = (0..tokens).map(|token| self.scores.visible(token).len()).max().unwrap_or(0);
        let cost = longest * if self.is_exact() { width } else { width.div_ceil(6) };
        if !self.is_exact() && self.scores.tokens >= MIN_TOKENS_IN_BLOCKS {
            let block = BLOCK_ROWS.div_ceil(all_heads / groups);
            let rows = block * all_heads;
            let tasks = out.par_chunks_mut(rows * width).zip(statistics.par_chunks_mut(rows));
            let scratch_len = longest * all_heads / groups;
            return parallel::for_each(
                tasks,
                cost * rows,
                scratch_len,
                |number, (out, statistics), scores| {
                    let own = number * block..tokens.min((number + 1) * block);
                    self.attend_block(own, scores, out, statistics)
                },
            );
        }

        // A group's heads go together to share what they read, unless that leaves threads idle.
        let is_narrow = tokens * groups < 2 * rayon::current_num_threads();
        let heads = if is_narrow { 1 } else { all_heads / groups };
        let tasks = out.par_chunks_mut(heads * width).zip(statistics.par_chunks_mut(heads));
        parallel::for_each(
            tasks,
            cost * heads,
            heads * longest,
            |number, (out, statistics), scores| {
                let task = Task::new(&self.scores, number * heads..(number + 1) * heads);
                let scores = &mut scores[..heads * task.cells.len()];
                self.dot_alone(&task, scores)?;
                self.mix(&task, scores, out, statistics)
            },
        )
    }

    /// `out` and `statistics` are those of all heads of the tokens.
    fn attend_block(
        &self,
        tokens: Range<usize>,
        scores: &mut [f32],
        out: &mut [f32],
        statistics: &mut [[f32; 2]],
    ) -> Result<()> {
        let Scores { heads: all_heads, groups, tokens: batch_len, .. } = self.scores;
        let (heads, depth, width) =
            (all_heads / groups, self.query.shape.row_len(), self.values.shape.row_len());
        let seen = tokens.clone().map(|token| self.scores.visible(token));
        let cells = seen.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();
        // Not where they belong to different batches, or to sequences that lie far apart.
        let is_shared = tokens.start / batch_len == (tokens.end - 1) / batch_len
            && cells.len() <= scores.len() / heads + BLOCK_ROWS;
        let rows = if is_shared { tokens.len() * heads } else { 0 };
        let (mut queries, mut dots) = (zeroed(rows * depth)?, zeroed(rows * cells.len())?);

        for group in 0..groups {
            let heads_of = |token: usize| {
                (token * groups + group) * heads..(token * groups + group + 1) * heads
            };
            if is_shared {
                for (token, queries) in tokens.clone().zip(queries.chunks_mut(heads * depth)) {
                    self.query.read(heads_of(token).start * depth, queries);
                }
                let all = Task::over(&self.scores, cells.clone(), heads_of(tokens.start));
                self.dot_keys_fast(&all, &queries, MAX_INPUTS, &mut dots)?;
            }
            for (at, token) in tokens.clone().enumerate() {
                let task = Task::new(&self.scores, heads_of(token));
                let (len, first) = (task.cells.len(), at * all_heads + group * heads);
                let scores = &mut scores[..heads * len];
                if !is_shared {
                    self.dot_alone(&task, scores)?;
                } else if len > 0 {
                    let shared = dots[at * heads * cells.len()..].chunks(cells.len());
                    for (own, shared) in scores.chunks_mut(len).zip(shared) {
                        own.copy_from_slice(&shared[task.cells.start - cells.start..][..len]);
                    }
                }
                self.mix(
                    &task,
                    scores,
                    &mut out[first * width..][..heads * width],
                    &mut statistics[first..][..heads],
                )?;
            }
        }
        Ok(())
    }

    /// Fills `scores`, which has a row for each head, with a column for each cell.
    fn dot_alone(&self, task: &Task, scores: &mut [f32]) -> Result<()> {
        let depth = self.query.shape.row_len();
        let mut queries = zeroed(task.heads.len() * depth)?;
        self.query.read(task.heads.start * depth, &mut queries);
        // Few at a time, which gives the same sums however the threads have divided the heads.
        if self.is_exact() {
            self.dot_keys(task, &queries, scores)
        } else {
            self.dot_keys_fast(task, &queries, 8, scores)
        }
    }

    /// Goes on from the dot products.
    fn mix(
        &self,
        task: &Task,
        scores: &mut [f32],
        out: &mut [f32],
        statistics: &mut [[f32; 2]],
    ) -> Result<()> {
        let len = task.cells.len();
        let mut mask = zeroed(len)?;
        mask.fill(HIDDEN);
        task.runs.iter().for_each(|run| mask[run.columns.clone()].fill(0.0));
        for (i, head) in task.heads.clone().enumerate() {
            for Run { columns, .. } in &task.runs {
                let first = task.cells.start + columns.start;
                self.scores.read_mask(head, first, &mut mask[columns.clone()]);
            }
            statistics[i] = self.weigh(head, &mask, &mut scores[i * len..][..len]);
        }

        let sum_values = if self.is_exact() { Self::sum_values } else { Self::sum_values_fast };
        sum_values(self, task, scores, out)
    }

    fn dot_keys(&self, task: &Task, queries: &[f32], scores: &mut [f32]) -> Result<()> {
        let [groups, depth] = self.keys.shape.last_axes();
        let mut key = zeroed(depth)?;
        for (column, row) in task.keys(groups) {
            self.keys.read_row(row, &mut key);
            for (head, query) in queries.chunks(depth).enumerate() {
                scores[head * task.cells.len() + column] = exact_dot(query, &key) as f32;
            }
        }
        Ok(())
    }

    /// Turns a head's dot products into the weights of the values, leaving `HIDDEN` where it sees
    /// none. Returns the softmax's shift and denominator.
    fn weigh(&self, head: usize, mask: &[f32], scores: &mut [f32]) -> [f32; 2] {
        let slope = self.scores.slope(head);
        for (score, &mask) in scores.iter_mut().zip(mask) {
            *score =
                if mask == HIDDEN { HIDDEN } else { self.scores.capped(*score) + slope * mask };
        }
        let mut sink = [HIDDEN];
        if let Some(sinks) = &self.sinks {
            sinks.read(head % self.scores.heads, &mut sink);
        }
        let most = maximum(&[maximum(scores), sink[0]]);
        if most == HIDDEN {
            return [f32::MIN, 0.0];
        }
        let mut sum = f64::from((sink[0] - most).exp());
        let mut weights = [0.0; PANEL];
        for scores in scores.chunks_mut(PANEL) {
            let weights = &mut weights[..scores.len()];
            weights.iter_mut().zip(&*scores).for_each(|(weight, score)| *weight = score - most);
            exponentiate(weights, self.precision);
            sum += sum_of(weights, |weight| weight);
            for (score, &weight) in scores.iter_mut().zip(&*weights) {
                *score = if *score == HIDDEN { HIDDEN } else { weight };
            }
        }
        let total = sum as f32;
        scores.iter_mut().for_each(|weight| *weight /= if *weight == HIDDEN { 1.0 } else { total });
        [most, total]
    }

    fn sum_values(&self, task: &Task, weights: &[f32], out: &mut [f32]) -> Result<()> {
        let [groups, width] = self.values.shape.last_axes();
        let (mut sums, mut value) = (zeroed::<f64>(out.len())?, zeroed(width)?);
        for (column, row) in task.keys(groups) {
            self.values.read_row(row, &mut value);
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

    fn dot_keys_fast(
        &self,
        task: &Task,
        queries: &[f32],
        at_once: usize,
        scores: &mut [f32],
    ) -> Result<()> {
        let (len, depth) = (task.cells.len(), self.keys.shape.row_len());
        for_panels(&self.keys, task, |columns, keys| {
            let heads = queries.chunks(depth).zip(scores.chunks_mut(len));
            let mut products: SmallVec<[_; 8]> = heads
                .map(|(input, row)| Product { input, out: &mut row[columns.clone()] })
                .collect();
            products.chunks_mut(at_once).for_each(|products| fast::multiply(keys, products));
        })
    }

    fn sum_values_fast(&self, task: &Task, weights: &[f32], out: &mut [f32]) -> Result<()> {
        let (len, width) = (task.cells.len(), self.values.shape.row_len());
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
    let (len, cell_axis) = (task.cells.len(), cache.shape.len() - 3);
    let mut scratch = zeroed(PANEL.min(len) * cache.float_panel_scratch())?;
    for Run { columns, first_key } in &task.runs {
        visit(
            columns.clone(),
            cache.float_panel(*first_key, cell_axis, columns.len(), &mut scratch),
        );
    }
    Ok(())
}
