//! Ops that work on one row at a time.

use std::cmp::Ordering;

use rayon::iter::IndexedParallelIterator;
use rayon::slice::ParallelSliceMut;

use super::call::Call;
use super::elementwise::exponentiate;
use super::parallel;
use super::view::View;
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::expr::Reduction;
use crate::graph::func::max;
use crate::graph::ir::Role;
use crate::graph::prim::{NormKind, Pairing};
use crate::options::Precision;

/// Copies each row of `x` to `out`, and lets `change` finish it there.
fn in_place(x: &View<'_>, out: &mut [f32], change: impl Fn(&mut [f32]) + Sync) -> Result<()> {
    let len = x.shape.row_len();
    parallel::for_each(out.par_chunks_mut(len), len, 0, |row, out, _: &mut [u8]| {
        x.read_row(row, out);
        change(out);
        Ok(())
    })
}

/// Several folds run side by side, to hide each one's latency.
#[inline(always)]
fn fold<T: Copy>(row: &[f32], start: T, term: impl Fn(f32) -> T, join: impl Fn(T, T) -> T) -> T {
    let ((eights, rest), mut lanes) = (row.as_chunks::<8>(), [start; 8]);
    for eight in eights {
        lanes.iter_mut().zip(eight).for_each(|(lane, &x)| *lane = join(*lane, term(x)));
    }
    lanes.into_iter().chain(rest.iter().map(|&x| term(x))).fold(start, &join)
}

pub(super) fn sum_of(row: &[f32], term: impl Fn(f64) -> f64) -> f64 {
    fold(row, -0.0, |x| term(x.into()), |a, b| a + b)
}

/// NaN wins.
pub(super) fn maximum(row: &[f32]) -> f32 {
    fold(row, f32::NEG_INFINITY, |x| x, max)
}

pub(super) fn reduce(call: &Call<'_>, reduction: Reduction, out: &mut [f32]) -> Result<()> {
    let x = call.view(Role::X);
    let len = x.shape.row_len();
    if reduction == Reduction::Sum && x.dtype.is_float() && !x.has_whole_rows() && out.len() > 8 {
        return sum_columns(call, out);
    }
    parallel::for_each(out.par_chunks_mut(1), len, len, |row, out, values: &mut [f32]| {
        x.read_words(row * len, bytemuck::cast_slice_mut(values));
        out[0] = match reduction {
            Reduction::Sum if x.dtype == DType::I32 => {
                f32::from_bits(values.iter().map(|x| x.to_bits()).fold(0, u32::wrapping_add))
            }
            Reduction::Sum => sum_of(values, |x| x) as f32,
            Reduction::Max => maximum(values),
        };
        Ok(())
    })
}

/// Sums many rows side by side, which reads a transposed view in the order of memory.
fn sum_columns(call: &Call<'_>, out: &mut [f32]) -> Result<()> {
    const TILE: usize = 512;
    let operand = &call.node[Role::X];
    let mut order = Vec::from_iter(0..operand.shape().len());
    order.rotate_right(1);
    let operand = operand.with_layout(operand.layout.permute(&order));
    let x = View::new(&operand, call.bytes(&operand));
    let (len, rows) = (x.shape[0], out.len());
    parallel::for_each(out.par_chunks_mut(TILE), TILE * len / 2, TILE, |tile, out, sums| {
        sums.fill(-0.0_f64);
        for column in 0..len {
            x.read(column * rows + tile * TILE, out);
            sums.iter_mut().zip(&*out).for_each(|(sum, &x)| *sum += f64::from(x));
        }
        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = *sum as f32);
        Ok(())
    })
}

pub(super) fn norm(x: &View<'_>, kind: NormKind, eps: f32, out: &mut [f32]) -> Result<()> {
    in_place(x, out, |row| {
        let len = row.len() as f64;
        let mean = match kind {
            NormKind::Rms => 0.0,
            NormKind::Layer => sum_of(row, |x| x) / len,
        };
        let variance = sum_of(row, |x| (x - mean) * (x - mean)) / len;
        let scale = (variance + f64::from(eps)).sqrt().recip();
        row.iter_mut().for_each(|x| *x = ((f64::from(*x) - mean) * scale) as f32);
    })
}

pub(super) fn softmax(x: &View<'_>, precision: Precision, out: &mut [f32]) -> Result<()> {
    in_place(x, out, |row| {
        let most = maximum(row);
        if most == f32::NEG_INFINITY {
            return row.fill(0.0);
        }
        row.iter_mut().for_each(|x| *x -= most);
        exponentiate(row, precision);
        let total = sum_of(row, |x| x) as f32;
        row.iter_mut().for_each(|x| *x /= total);
    })
}

pub(super) fn hadamard(x: &View<'_>, out: &mut [f32]) -> Result<()> {
    let len = x.shape.row_len();
    parallel::for_each(out.par_chunks_mut(len), 8 * len, len, |row, out, sums: &mut [f64]| {
        x.read_row(row, out);
        sums.iter_mut().zip(&*out).for_each(|(sum, &x)| *sum = x.into());
        for distance in (0..len.ilog2()).map(|bit| 1 << bit) {
            for block in sums.chunks_mut(2 * distance) {
                let (low, high) = block.split_at_mut(distance);
                low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
            }
        }
        out.iter_mut().zip(sums).for_each(|(y, sum)| *y = (*sum / (len as f64).sqrt()) as f32);
        Ok(())
    })
}

pub(super) fn cumsum(x: &View<'_>, out: &mut [u32]) -> Result<()> {
    let len = x.shape.row_len();
    parallel::for_each(out.par_chunks_mut(len), len, 0, |row, out, _: &mut [u8]| {
        x.read_words(row * len, out);
        let (mut integer, mut float) = (0_u32, 0.0);
        for word in out {
            integer = integer.wrapping_add(*word);
            float += f64::from(f32::from_bits(*word));
            *word = if x.dtype == DType::I32 { integer } else { (float as f32).to_bits() };
        }
        Ok(())
    })
}

/// NaN is above all.
fn compare(x: f32, y: f32) -> Ordering {
    x.partial_cmp(&y).unwrap_or(x.is_nan().cmp(&y.is_nan()))
}

pub(super) fn argsort(x: &View<'_>, descending: bool, out: &mut [u32]) -> Result<()> {
    let len = x.shape.row_len();
    parallel::for_each(out.par_chunks_mut(len), 8 * len, len, |row, order, words: &mut [u32]| {
        x.read_words(row * len, words);
        order.iter_mut().zip(0..u32::MAX).for_each(|(id, position)| *id = position);
        order.sort_by(|&a, &b| {
            let [a, b] = if descending { [b, a] } else { [a, b] }.map(|id| words[id as usize]);
            match x.dtype {
                DType::I32 => a.cast_signed().cmp(&b.cast_signed()),
                _ => compare(f32::from_bits(a), f32::from_bits(b)),
            }
        });
        Ok(())
    })
}

pub(super) fn top_k(x: &View<'_>, k: usize, values: &mut [f32], ids: &mut [u32]) -> Result<()> {
    let len = x.shape.row_len();
    let rows = values.par_chunks_mut(k).zip(ids.par_chunks_mut(k));
    parallel::for_each(rows, len, 2 * len, |row, (values, ids), scratch: &mut [u32]| {
        let (scores, order) = scratch.split_at_mut(len);
        let scores = bytemuck::cast_slice_mut(scores);
        x.read_row(row, scores);
        let best_first = |a: &u32, b: &u32| -> Ordering {
            compare(scores[*b as usize], scores[*a as usize]).then(a.cmp(b))
        };
        order.iter_mut().zip(0..u32::MAX).for_each(|(id, position)| *id = position);
        order.select_nth_unstable_by(k - 1, best_first);
        order[..k].sort_unstable_by(best_first);
        ids.copy_from_slice(&order[..k]);
        values.iter_mut().zip(ids).for_each(|(value, id)| *value = scores[*id as usize]);
        Ok(())
    })
}

pub(super) fn rope(call: &Call<'_>, pairing: Pairing, out: &mut [f32]) -> Result<()> {
    let [x, cosines, sines] = [Role::X, Role::Cosines, Role::Sines].map(|role| call.view(role));
    let (len, pairs) = (x.shape.row_len(), cosines.shape.row_len());
    parallel::for_each(out.par_chunks_mut(len), len, 2 * pairs, |row, out, angles| {
        let (cos, sin) = angles.split_at_mut(pairs);
        x.read_row(row, out);
        cosines.read_row(row, cos);
        sines.read_row(row, sin);
        for pair in 0..pairs {
            let (first, second) = match pairing {
                Pairing::Adjacent => (2 * pair, 2 * pair + 1),
                Pairing::Halves => (pair, pair + pairs),
            };
            let (u, v) = (out[first], out[second]);
            out[first] = u * cos[pair] - v * sin[pair];
            out[second] = u * sin[pair] + v * cos[pair];
        }
        Ok(())
    })
}
