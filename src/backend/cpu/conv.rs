//! Convolution, as one dot product for each filter and patch.

use rayon::slice::ParallelSliceMut;

use super::call::Call;
use super::fast::{self, Panel, Product};
use super::matmul::exact_dot;
use super::memory::zeroed;
use super::parallel;
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::ir::Role;
use crate::graph::prim::Sweep;
use crate::options::Precision;

/// The positions that one task computes, for all filters.
const TILE: usize = 48;

fn coordinates(index: usize, extents: &[usize]) -> [usize; 3] {
    [index / extents[2] / extents[1], index / extents[2] % extents[1], index % extents[2]]
}

/// Fills each row of `sums` with the products of one patch and all filters.
fn multiply(
    filters: &[f32],
    patches: &[f32],
    depth: usize,
    precision: Precision,
    sums: &mut [f32],
) {
    let rows = filters.len() / depth;
    let products = patches.chunks(depth).zip(sums.chunks_mut(rows));
    if precision == Precision::Exact {
        for (patch, sums) in products {
            let dots = filters.chunks(depth).map(|filter| exact_dot(filter, patch) as f32);
            sums.iter_mut().zip(dots).for_each(|(sum, dot)| *sum = dot);
        }
        return;
    }
    let (dtype, bytes) = (DType::F32, bytemuck::cast_slice(filters));
    let panel = Panel { dtype, bytes, stride: dtype.bytes(depth), rows, row_len: depth };
    fast::multiply(panel, &mut Vec::from_iter(products.map(|(input, out)| Product { input, out })));
}

pub(super) fn conv(
    call: &Call<'_>,
    sweeps: &[Sweep; 3],
    precision: Precision,
    out: &mut [f32],
) -> Result<()> {
    let (x, weight) = (call.view(Role::X), call.view(Role::Weight));
    let (extents, tap_extents) = (&x.shape[3..], &weight.shape[3..]);
    let output_extents = &call.node.output().shape[3..];
    let [plane, taps, positions] =
        [extents, tap_extents, output_extents].map(|axes| axes.iter().product::<usize>());
    let (groups, count, channels) = (weight.shape[0], weight.shape[1], weight.shape[2]);
    let depth = channels * taps;
    let place = |position: usize, tap: usize| {
        let (position, tap) =
            (coordinates(position, output_extents), coordinates(tap, tap_extents));
        (0..3).try_fold(0, |place, axis| {
            let Sweep { stride, dilation, padding } = sweeps[axis];
            let at = (position[axis] * stride + tap[axis] * dilation).checked_sub(padding)?;
            (at < extents[axis]).then_some(place * extents[axis] + at)
        })
    };

    let (mut image, mut filters) = (zeroed(channels * plane)?, zeroed(weight.shape.elements())?);
    let mut by_position: Vec<f32> = zeroed(positions * count)?;
    weight.read(0, &mut filters);
    for (index, out) in out.chunks_mut(count * positions).enumerate() {
        x.read_row(index, &mut image);
        let filters = &filters[index % groups * count * depth..][..count * depth];
        let (tiles, cost) = (by_position.par_chunks_mut(TILE * count), TILE * count * depth / 8);
        let scratch_len = TILE.min(positions) * depth;
        parallel::for_each(tiles, cost, scratch_len, |tile, sums, patches: &mut [f32]| {
            let patches = &mut patches[..sums.len() / count * depth];
            for (i, patch) in patches.chunks_mut(depth).enumerate() {
                for tap in 0..taps {
                    let place = place(tile * TILE + i, tap);
                    for (channel, value) in patch[tap..].iter_mut().step_by(taps).enumerate() {
                        *value = place.map_or(0.0, |place| image[channel * plane + place]);
                    }
                }
            }
            multiply(filters, patches, depth, precision, sums);
            Ok(())
        })?;
        // Sixteen filters' sums share a line of the cache.
        let planes = out.par_chunks_mut(16 * positions);
        parallel::for_each(planes, 16 * positions, 0, |group, planes, _: &mut [u8]| {
            for (position, sums) in by_position.chunks(count).enumerate() {
                let own = planes[position..].iter_mut().step_by(positions);
                own.zip(&sums[16 * group..]).for_each(|(value, &sum)| *value = sum);
            }
            Ok(())
        })?;
    }
    Ok(())
}
