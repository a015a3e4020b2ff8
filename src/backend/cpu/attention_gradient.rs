//! The gradients of attention, one row at a time, with sums in `f64`.

use rayon::slice::ParallelSliceMut;

use super::attention::{HIDDEN, Scores};
use super::call::Call;
use super::matmul::exact_dot;
use super::memory::zeroed;
use super::parallel;
use crate::error::Result;
use crate::graph::ir::Role;
use crate::graph::prim::{Differentiated, Scoring};

/// A whole operand as `f32`.
struct Rows {
    values: Vec<f32>,
    len: usize,
}

impl Rows {
    fn new(call: &Call<'_>, role: Role) -> Result<Self> {
        let view = call.view(role);
        let mut values = zeroed(view.shape.elements())?;
        view.read(0, &mut values);
        Ok(Self { values, len: view.shape.row_len() })
    }

    fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.len..][..self.len]
    }
}

pub(super) fn gradient(
    call: &Call<'_>,
    scoring: Scoring,
    of: Differentiated,
    out: &mut [f32],
) -> Result<()> {
    let scores = Scores::new(call, scoring);
    let Scores { tokens, heads, cells, groups, .. } = scores;
    let (query, upstream) = (Rows::new(call, Role::Query)?, Rows::new(call, Role::Upstream)?);
    let (keys, values) = (Rows::new(call, Role::Keys)?, Rows::new(call, Role::Values)?);
    let statistics = Rows::new(call, Role::Statistics)?;

    // Adds what passes between one row of the queries and one cell.
    let add = |row: usize, cell: usize, sums: &mut [f64]| {
        let mut bias = [0.0];
        scores.read_mask(row, cell, &mut bias);
        let Some(key) = scores.key_row(row, cell).filter(|_| bias[0] != HIDDEN) else { return };
        let score = scores.capped(exact_dot(query.row(row), keys.row(key)) as f32);
        let [shift, total, overlap] = [0, 1, 2].map(|i| f64::from(statistics.row(row)[i]));
        let share = (f64::from(score + scores.slope(row) * bias[0]) - shift).exp();
        // Beside a mask such as -1e9, the score may round to another number than it did before.
        let probability = if total == 0.0 { 0.0 } else { (share / total).clamp(0.0, 1.0) };
        let of_dot = || {
            let through_cap = scoring.soft_cap.map_or(1.0, |cap| 1.0 - (score / cap.get()).powi(2));
            let surplus = exact_dot(upstream.row(row), values.row(key)) - overlap;
            probability * surplus * f64::from(through_cap * scoring.scale.get())
        };
        let (weight, term) = match of {
            Differentiated::Query => (of_dot(), keys.row(key)),
            Differentiated::Keys => (of_dot(), query.row(row)),
            Differentiated::Values => (probability, upstream.row(row)),
        };
        sums.iter_mut().zip(term).for_each(|(sum, &x)| *sum += weight * f64::from(x));
    };

    let len = call.node.output().shape.row_len();
    let cost = tokens.max(cells) * len;
    parallel::for_each(out.par_chunks_mut(len), cost, len, |own, out, sums: &mut [f64]| {
        sums.fill(0.0);
        if of == Differentiated::Query {
            scores.visible(own / heads).for_each(|cell| add(own, cell, sums));
        } else {
            let (batch, cell, members) =
                (own / groups / cells, own / groups % cells, heads / groups);
            let sees_it = |&token: &usize| scores.visible(token).contains(&cell);
            for token in (batch * tokens..(batch + 1) * tokens).filter(sees_it) {
                let first = token * heads + own % groups * members;
                (first..first + members).for_each(|row| add(row, cell, sums));
            }
        }
        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = *sum as f32);
        Ok(())
    })
}
