//! Convolution, as one dot product for each filter and patch.

use rayon::slice::ParallelSliceMut;

use super::call::Call;
use super::matmul::exact_dot;
use super::memory::zeroed;
use super::parallel;
use crate::error::Result;
use crate::graph::ir::Role;
use crate::graph::prim::Sweep;
use crate::options::Precision;

/// The positions that one task computes, for all filters.
const TILE: usize = 16;

fn coordinates(index: usize, extents: &[usize]) -> [usize; 3] {
    [index / extents[2] / extents[1], index / extents[2] % extents[1], index % extents[2]]
}

fn dot(a: &[f32], b: &[f32], precision: Precision) -> f32 {
    if precision == Precision::Exact {
        return exact_dot(a, b) as f32;
    }
    // Independent sums, which the compiler vectorizes.
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut sums = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        (0..16).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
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
            for (f, filter) in filters.chunks(depth).enumerate() {
                for (i, patch) in patches.chunks(depth).enumerate() {
                    sums[i * count + f] = dot(filter, patch, precision);
                }
            }
            Ok(())
        })?;
        for (i, value) in out.iter_mut().enumerate() {
            *value = by_position[i % positions * count + i / positions];
        }
    }
    Ok(())
}
