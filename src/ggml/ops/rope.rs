//! Rotary position embedding. `Rope` cannot serve, as the factors on the frequencies are a tensor.

use std::f32::consts::TAU;

use vkgraph::{Error, Pairing, Result, Tensor};

use super::call::{Call, scaled};
use super::constants::{
    ROPE_TYPE_IMROPE, ROPE_TYPE_MROPE, ROPE_TYPE_NEOX, ROPE_TYPE_NORMAL, ROPE_TYPE_VISION,
};
use super::{Operation, gives};
use crate::require;

pub const OPS: &[Operation] =
    &[gives("ROPE", |c| rope(c, 1.0)), gives("ROPE_BACK", |c| rope(c, -1.0))];

fn rope<'g>(c: &Call<'_, 'g>, direction: f32) -> Result<Tensor<'g>> {
    let ([_, tokens, _, len], [dims], [offset], mode, g) =
        (c.shape, c.sizes(1)?, c.sizes(15)?, c.int(2), c.graph);
    let (pairing, pairs) = match mode {
        ROPE_TYPE_NORMAL => (Pairing::Adjacent, dims / 2),
        ROPE_TYPE_NEOX | ROPE_TYPE_MROPE | ROPE_TYPE_IMROPE => (Pairing::Halves, dims / 2),
        ROPE_TYPE_VISION => (Pairing::Halves, dims),
        _ => return Err(Error::Unsupported(format!("there is no mode {mode}"))),
    };
    require!(offset + 2 * pairs <= len, "a head of {len} does not hold {pairs} pairs");
    // llama.cpp asks about such a node to learn where the factors should lie.
    if pairs == 0 {
        return c.floats(0);
    }
    let (streams, steps) = sections(c, pairs)?;
    let frequency = |pair: usize| {
        let plain = f64::from(c.float(5)).powf(-2.0 * steps[pair] as f64 / dims as f64) as f32;
        direction * plain * yarn_factor(c, dims, pair)
    };
    let frequencies = g.constant(&Vec::from_iter((0..pairs).map(frequency)), [pairs]);
    let frequencies = if c.has(2) {
        frequencies / c.floats(2)?.flatten(0, 3).slice(0, ..pairs)
    } else {
        frequencies
    };
    let positions = match streams {
        Some(streams) => {
            c.tensor(1)?.reshape([4, tokens]).transpose(0, 1).take(1, g.constant(&streams, [pairs]))
        }
        None => c.tensor(1)?.reshape([tokens, 1]),
    };

    // Cosines and sines are two planes of one table, which makes them one dispatch.
    let angles = positions.unsqueeze(1) * frequencies.broadcast_to([2, pairs]);
    let yarn_gain = if c.float(7) == 0.0 { 1.0 } else { 1.0 - 0.1 * c.float(6).ln() };
    let table =
        scaled(g.arange(2).unsqueeze(1).select(angles.sin(), angles.cos()), c.float(8) * yarn_gain);
    let ([cosines, sines], x) = (table.chunk(1), c.floats(0)?);
    let rotated = x.slice(3, offset..).rotate_pairs(cosines, sines, pairing);
    Ok(if offset == 0 { rotated } else { g.concat(&[x.slice(3, ..offset), rotated], 3) })
}

/// For each pair, which of four streams of positions turns it, and how many steps its frequency has
/// fallen. They start anew in each section of a vision encoder.
fn sections(c: &Call<'_, '_>, pairs: usize) -> Result<(Option<Vec<i32>>, Vec<usize>)> {
    let (mode, sections) = (c.int(2), c.sizes::<4>(11)?);
    if mode & ROPE_TYPE_MROPE == 0 {
        return Ok((None, (0..pairs).collect()));
    }
    let period: usize = sections.iter().sum();
    require!(period > 0, "its sections are empty");
    let of_pair = |pair: usize| {
        let (mut place, mut stream) = (pair % period, 0);
        if mode == ROPE_TYPE_IMROPE {
            return (if place / 3 < sections[place % 3] { place as i32 % 3 } else { 3 }, pair);
        }
        while place >= sections[stream] {
            (place, stream) = (place - sections[stream], stream + 1);
        }
        (stream as i32, if mode == ROPE_TYPE_VISION { place } else { pair })
    };
    let (streams, steps) = (0..pairs).map(of_pair).unzip();
    Ok((Some(streams), steps))
}

/// Pairs that turn often within the original context keep their frequency. Slow ones are scaled.
fn yarn_factor(c: &Call<'_, '_>, dims: usize, pair: usize) -> f32 {
    let (context, [base, scale, extrapolation]) =
        (c.int(4) as f32, [5, 6, 7].map(|at| c.float(at)));
    if extrapolation == 0.0 {
        return scale;
    }
    let pair_turning = |turns: f32| dims as f32 / 2.0 * (context / (turns * TAU)).log(base);
    let first = pair_turning(c.float(9)).floor().max(0.0);
    let last = pair_turning(c.float(10)).ceil().min(dims as f32 - 1.0);
    let kept =
        extrapolation * (1.0 - ((pair as f32 - first) / (last - first).max(0.001)).clamp(0.0, 1.0));
    kept + (1.0 - kept) * scale
}
