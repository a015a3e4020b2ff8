//! Matrix products. Plain, batched and expert products are all cut into the same tiles.

use std::borrow::Cow;
use std::ops::Range;

use rayon::iter::IntoParallelIterator;
use rayon::slice::ParallelSliceMut;
use smallvec::SmallVec;

use super::call::Call;
use super::fast::{self, MAX_INPUTS, Product, Rounded, SPAN};
use super::memory::{with_capacity, zeroed};
use super::parallel;
use super::view::View;
use crate::error::Result;
use crate::graph::ir::Role;
use crate::options::Precision;

/// The most rows of the weight in a tile: few enough that they stay in the cache.
const TILE: usize = 32;

/// A row of `X`, by its number, and the row of the output that it makes with one matrix.
struct Assignment<'a> {
    matrix: usize,
    input: usize,
    out: &'a mut [f32],
}

/// Some rows of the weight, counted across all its matrices, times some rows of `X`.
struct Tile<'a, T> {
    rows: Range<usize>,
    products: SmallVec<[Product<'a, T>; 1]>,
}

pub(super) fn matmul(call: &Call<'_>, precision: Precision, out: &mut [f32]) -> Result<()> {
    product(call.view(Role::X), call.view(Role::Weight), call.optional(Role::Ids), precision, out)
}

pub(super) fn product(
    x: View<'_>,
    weight: View<'_>,
    ids: Option<View<'_>>,
    precision: Precision,
    out: &mut [f32],
) -> Result<()> {
    let (depth, axis) = (x.shape.row_len(), weight.shape.len() - 2);
    let assignments = assignments(&x, &weight, ids, out)?;
    // The vectorized kernels do a dozen products in the time of one elementwise operation.
    let cost = TILE * depth * x.shape.rows().min(MAX_INPUTS) / 12;

    if precision != Precision::Exact && weight.dtype.is_quantized() {
        let inputs = rounded(&x, fast::group_len(weight.dtype))?;
        // Half as many inputs, as each chunk goes through all of them in the first-level cache.
        let tiles =
            tiles(assignments, &inputs, depth.div_ceil(SPAN), MAX_INPUTS / 2)?.into_par_iter();
        let scratch_len = if fast::is_read_in_place(weight.dtype) { 0 } else { TILE * depth / 32 };
        return parallel::for_each(tiles, cost, scratch_len, |_, mut tile, chunks| {
            let panel = weight.panel(tile.rows.start, axis, tile.rows.len());
            let panel = if chunks.is_empty() { panel } else { panel.unpacked(chunks) };
            fast::multiply_rounded(panel, &mut tile.products);
            Ok(())
        });
    }
    let inputs = floats(&x)?;
    let tiles = tiles(assignments, &inputs, depth, MAX_INPUTS)?.into_par_iter();
    if precision != Precision::Exact {
        let scratch_len = TILE.min(weight.shape[axis]) * weight.float_panel_scratch();
        return parallel::for_each(tiles, cost, scratch_len, |_, mut tile, scratch| {
            let panel = weight.float_panel(tile.rows.start, axis, tile.rows.len(), scratch);
            fast::multiply(panel, &mut tile.products);
            Ok(())
        });
    }
    parallel::for_each(tiles, 12 * cost, depth, |_, mut tile, weights| {
        for (column, row) in tile.rows.enumerate() {
            weight.read_row(row, weights);
            for Product { input, out } in &mut tile.products {
                out[column] = exact_dot(weights, input) as f32;
            }
        }
        Ok(())
    })
}

/// Sorted by matrix. An output row whose expert does not exist is zeroed instead.
fn assignments<'a>(
    x: &View<'_>,
    weight: &View<'_>,
    ids: Option<View<'_>>,
    out: &'a mut [f32],
) -> Result<Vec<Assignment<'a>>> {
    let height = weight.shape[weight.shape.len() - 2];
    let (matrices, count) = (weight.shape.rows() / height, out.len() / height);
    // A token's experts may share one input row.
    let outputs_per_input = count / x.shape.rows();
    let mut assignments = with_capacity(count)?;
    for (row, out) in out.chunks_mut(height).enumerate() {
        let matrix = match &ids {
            Some(ids) => ids.id(row, matrices),
            None => Some(row / (count / matrices)),
        };
        match matrix {
            Some(matrix) => {
                assignments.push(Assignment { matrix, input: row / outputs_per_input, out })
            }
            None => out.fill(0.0),
        }
    }
    assignments.sort_unstable_by_key(|assignment| (assignment.matrix, assignment.input));
    Ok(assignments)
}

/// `inputs` has `len` items for each row of `X`.
fn tiles<'a, T>(
    mut assignments: Vec<Assignment<'a>>,
    inputs: &'a [T],
    len: usize,
    max_inputs: usize,
) -> Result<Vec<Tile<'a, T>>> {
    let height = assignments.first().map_or(0, |assignment| assignment.out.len());
    let same_matrix = |a: &Assignment<'_>, b: &Assignment<'_>| a.matrix == b.matrix;
    let batches: usize =
        assignments.chunk_by(same_matrix).map(|run| run.len().div_ceil(max_inputs)).sum();
    let mut tiles = with_capacity(batches * height.div_ceil(TILE))?;
    // Batches of even size, as a small last one would decode the weights for little.
    let even = |len: usize| len.div_ceil(len.div_ceil(max_inputs));
    let runs = assignments.chunk_by_mut(same_matrix);
    for batch in runs.flat_map(|run| run.chunks_mut(even(run.len()))) {
        let end = (batch[0].matrix + 1) * height;
        for start in (end - height..end).step_by(TILE) {
            let rows = start..end.min(start + TILE);
            let next_columns = |assignment: &mut Assignment<'a>| {
                let (out, rest) = std::mem::take(&mut assignment.out).split_at_mut(rows.len());
                assignment.out = rest;
                Product { input: &inputs[assignment.input * len..][..len], out }
            };
            let products = batch.iter_mut().map(next_columns).collect();
            tiles.push(Tile { rows, products });
        }
    }
    Ok(tiles)
}

/// All of `x`, packed.
fn floats<'a>(x: &View<'a>) -> Result<Cow<'a, [f32]>> {
    if let Some(words) = x.words_in_place(0, x.shape.elements()).filter(|_| x.dtype.is_float()) {
        return Ok(Cow::Borrowed(bytemuck::cast_slice(words)));
    }
    let (mut values, len) = (zeroed(x.shape.elements())?, x.shape.row_len());
    parallel::for_each(values.par_chunks_mut(len), len / 8, 0, |row, out, _: &mut [u8]| {
        x.read_row(row, out);
        Ok(())
    })?;
    Ok(values.into())
}

/// All of `x`, rounded to 8 bits.
fn rounded(x: &View<'_>, group_len: usize) -> Result<Vec<Rounded>> {
    let len = x.shape.row_len();
    let mut spans = zeroed(x.shape.rows() * len.div_ceil(SPAN))?;
    parallel::for_each(
        spans.par_chunks_mut(len.div_ceil(SPAN)),
        len / 2,
        len,
        |row, out, values| {
            x.read_row(row, values);
            fast::round(values, group_len, out);
            Ok(())
        },
    )?;
    Ok(spans)
}

/// The products are exact in `f64`. Several sums run side by side, to hide each one's latency.
pub(super) fn exact_dot(a: &[f32], b: &[f32]) -> f64 {
    let times = |a: f32, b: f32| f64::from(a) * f64::from(b);
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<4>(), b.as_chunks::<4>());
    let mut sums = [0.0; 4];
    for (a, b) in a.iter().zip(b) {
        sums[0] += times(a[0], b[0]);
        sums[1] += times(a[1], b[1]);
        sums[2] += times(a[2], b[2]);
        sums[3] += times(a[3], b[3]);
    }
    a_rest.iter().zip(b_rest).map(|(&a, &b)| times(a, b)).chain(sums).sum()
}
