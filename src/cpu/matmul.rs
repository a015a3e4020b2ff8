//! Matrix products. Plain, batched and expert products are all cut into the same tiles.

use std::ops::Range;

use rayon::iter::IntoParallelIterator;
use rayon::slice::ParallelSliceMut;
use smallvec::SmallVec;

use super::memory::{with_capacity, zeroed};
use super::view::View;
use super::{Call, parallel};
use crate::error::Result;
use crate::graph::ir::Role;

/// The most rows of either operand in a tile: few enough that both stay in the cache.
const TILE: usize = 32;

/// Where the products of one row of `X` go.
pub(super) struct Product<'a> {
    pub input: usize,
    pub out: &'a mut [f32],
}

/// Some rows of the weight, counted across all its matrices, times some rows of `X`.
pub(super) struct Tile<'a> {
    pub rows: Range<usize>,
    pub products: SmallVec<[Product<'a>; 1]>,
}

pub(super) fn matmul(call: &Call<'_>, out: &mut [f32]) -> Result<()> {
    let (x, weight) = (call.view(Role::X), call.view(Role::Weight));
    let tiles = tiles(&x, &weight, call.optional(Role::Ids), out)?;
    exact(&x, &weight, tiles)
}

fn tiles<'a>(
    x: &View<'_>,
    weight: &View<'_>,
    ids: Option<View<'_>>,
    out: &'a mut [f32],
) -> Result<Vec<Tile<'a>>> {
    let height = weight.shape[weight.shape.len() - 2];
    let (matrices, count) = (weight.shape.rows() / height, out.len() / height);
    let mut products: Vec<(usize, Product<'a>)> = with_capacity(count)?;
    for (row, out) in out.chunks_mut(height).enumerate() {
        let matrix = match &ids {
            Some(ids) => ids.id(row, matrices),
            None => Some(row / (count / matrices)),
        };
        match matrix {
            // A token's experts may share one input row.
            Some(matrix) => {
                products.push((matrix, Product { input: row / (count / x.shape.rows()), out }));
            }
            None => out.fill(0.0),
        }
    }
    products.sort_unstable_by_key(|(matrix, product)| (*matrix, product.input));

    let batches = (count.div_ceil(TILE) + matrices).min(count);
    let mut tiles = with_capacity(batches * height.div_ceil(TILE))?;
    for batch in products.chunk_by_mut(|a, b| a.0 == b.0).flat_map(|same| same.chunks_mut(TILE)) {
        let end = (batch[0].0 + 1) * height;
        for start in (end - height..end).step_by(TILE) {
            let rows = start..end.min(start + TILE);
            let next_columns = |(_, product): &mut (usize, Product<'a>)| {
                let (head, tail) = std::mem::take(&mut product.out).split_at_mut(rows.len());
                product.out = tail;
                Product { input: product.input, out: head }
            };
            let products = batch.iter_mut().map(next_columns).collect();
            tiles.push(Tile { rows, products });
        }
    }
    Ok(tiles)
}

/// All of `x`, packed.
pub(super) fn floats(x: &View<'_>) -> Result<Vec<f32>> {
    let (mut values, len) = (zeroed(x.shape.elements())?, x.shape.row_len());
    parallel::for_each(values.par_chunks_mut(len), len / 8, 0, |row, out, _: &mut [u8]| {
        x.read_row(row, out);
        Ok(())
    })?;
    Ok(values)
}

fn exact(x: &View<'_>, weight: &View<'_>, tiles: Vec<Tile<'_>>) -> Result<()> {
    let (inputs, depth) = (floats(x)?, x.shape.row_len());
    parallel::for_each(tiles.into_par_iter(), TILE * depth, depth, |_, mut tile, weights| {
        for (column, row) in tile.rows.enumerate() {
            weight.read_row(row, weights);
            for Product { input, out } in &mut tile.products {
                out[column] = exact_dot(weights, &inputs[*input * depth..][..depth]) as f32;
            }
        }
        Ok(())
    })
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
