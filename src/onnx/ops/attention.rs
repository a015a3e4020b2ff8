//! Attention and rotary embeddings.

use super::shape::pad_axis;
use super::{Op, op};
use crate::onnx::array::Type;
use crate::onnx::call::{Call, Outputs, concat};
use crate::onnx::value::{Value, held_as};
use crate::onnx::{ensure, refuse};
use crate::{Attention, DType, Pairing, Result, Tensor};

pub(super) const OPS: &[Op] = &[
    op(
        "Attention",
        7,
        "is_causal=0 kv_num_heads:int q_num_heads:int qk_matmul_output_mode=0 scale:float \
         softcap=0.0 softmax_precision:int left_window_size=-1 right_window_size=-1",
        attention,
    ),
    op("RotaryEmbedding", 4, "interleaved=0 num_heads:int rotary_embedding_dim=0", |c| {
        let x = tokens_first(c, 0, "num_heads")?;
        let ids = c.optional(3)?;
        let [cos, sin] =
            [c.input(1)?, c.input(2)?].map(|table| ids.map_or(table, |ids| table.get_rows(ids)));
        let pairs = match c.int("rotary_embedding_dim")? {
            0 => x.extent(-1) / 2,
            _ => c.count("rotary_embedding_dim")? / 2,
        };
        let y = rotated(x, [cos, sin].map(|it| it.slice(-1, ..pairs)), c.flag("interleaved")?);
        c.one(like_input(c, y)?)
    }),
];

/// `(B, T, H * D)` as `(B, T, H, D)`.
pub(super) fn split_heads(x: Tensor<'_>, heads: usize) -> Tensor<'_> {
    x.reshape([x.extent(0), x.extent(1), heads, x.extent(2) / heads])
}

/// An input `(B, H, T, D)`, or `(B, T, H * D)` with `H` in an attribute, as `(B, T, H, D)`.
pub(super) fn tokens_first<'g>(c: &Call<'_, 'g>, input: usize, heads: &str) -> Result<Tensor<'g>> {
    c.require_floats(input)?;
    match c.shape(input)?.len() {
        3 => Ok(split_heads(c.input(input)?, c.count(heads)?)),
        4 => Ok(c.input(input)?.transpose(1, 2)),
        rank => refuse!("input {} with {rank} axes", input + 1),
    }
}

/// The inverse of [`tokens_first`] for the first input.
pub(super) fn like_input<'g>(c: &Call<'_, 'g>, y: Tensor<'g>) -> Result<Tensor<'g>> {
    Ok(if c.shape(0)?.len() == 3 { y.flatten(2, 3) } else { y.transpose(1, 2) })
}

/// Rotates heads `(B, T, H, D)` by the cosines and sines `(B, T, pairs)`.
pub(super) fn rotated<'g>(
    x: Tensor<'g>,
    angles: [Tensor<'g>; 2],
    is_interleaved: bool,
) -> Tensor<'g> {
    let pairing = if is_interleaved { Pairing::Adjacent } else { Pairing::Halves };
    x.rotate_pairs(angles[0].unsqueeze(-2), angles[1].unsqueeze(-2), pairing)
}

/// New keys or values `(B, T, G, D)` after those of a cache `(B, G, P, D)`.
pub(super) fn after_past<'g>(
    c: &Call<'_, 'g>,
    past: Option<Tensor<'g>>,
    new: Tensor<'g>,
) -> Tensor<'g> {
    past.map_or(new, |past| concat(c.g, &[past, new.transpose(1, 2)], 2).transpose(1, 2))
}

/// A mask that broadcasts to `(B, H, T, S)`, in the order of [`Attention::mask`].
pub(super) fn mask_layout(mask: Tensor<'_>) -> Tensor<'_> {
    (mask.shape().len()..4).fold(mask, |mask, _| mask.unsqueeze(0)).transpose(1, 2)
}

/// The ranges `(B, T, 2)` of queries at `positions (B, T)` that see so many keys before and after
/// their own, of the first `lens (B, 1)`.
pub(super) fn ranges<'g>(
    positions: Tensor<'g>,
    [before, after]: [Option<i64>; 2],
    lens: Tensor<'g>,
) -> Tensor<'g> {
    let reach = |keys: Option<i64>| keys.unwrap_or(i64::MAX).min(1 << 30) as i32;
    let end = (positions + (reach(after) + 1)).minimum(lens);
    let start = (positions - reach(before)).maximum(0).broadcast_to(end.shape());
    positions.graph().stack(&[start, end], -1)
}

fn attention<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let query = tokens_first(c, 0, "q_num_heads")?;
    let keys = after_past(c, c.optional(4)?, tokens_first(c, 1, "kv_num_heads")?);
    let values = after_past(c, c.optional(5)?, tokens_first(c, 2, "kv_num_heads")?);
    let (tokens, heads, cells) = (query.extent(1), query.extent(2), keys.extent(1));
    let scale = c.float("scale").unwrap_or((query.extent(3) as f32).sqrt().recip());
    let cap = Some(c.float("softcap")?).filter(|&cap| cap > 0.0);

    let lens = c.optional(6)?.map(|lens| held_as(lens, DType::I32).unsqueeze(-1));
    let offset = match lens {
        _ if c.has(4) => c.g.constant(&[c.dims::<4>(4)?[2] as i32], [1, 1]),
        Some(lens) => lens - tokens as i32,
        None => c.g.constant(&[0], [1, 1]),
    };
    let [before, after] =
        [c.int("left_window_size")?, c.int("right_window_size")?].map(|it| (it >= 0).then_some(it));
    let after = if c.flag("is_causal")? { Some(0) } else { after };
    let seen = (lens.is_some() || before.or(after).is_some()).then(|| {
        ranges(
            offset + c.g.arange(tokens),
            [before, after],
            lens.unwrap_or(c.g.constant(&[cells as i32], [])),
        )
    });
    let mut mask = c.optional(3)?.map(mask_layout);
    if let Some(given) = mask {
        let added = if c.kind(3)? == Type::Bool {
            given.select(0.0, f32::NEG_INFINITY)
        } else {
            held_as(given, DType::F32)
        };
        let missing = cells as i64 - given.extent(-1) as i64;
        ensure!(missing >= 0, "its mask is longer than its keys");
        mask = Some(pad_axis(added, 3, [0, missing], c.g.full([], f32::NEG_INFINITY))?);
    }

    let options = Attention::new().scale(scale);
    let options = cap.map_or(options, |cap| options.soft_cap(cap));
    let options = seen.map_or(options, |seen| options.ranges(seen));
    let y = query.attention(keys, values, mask.map_or(options, |mask| options.mask(mask)));
    let mut outputs = vec![c.like(like_input(c, y)?)?, c.like(keys.transpose(1, 2))?];
    outputs.push(Value::traced(values.transpose(1, 2), c.kind(2)?));
    if c.wants(3) {
        let [batch, groups, depth] = [0, 2, 3].map(|axis| keys.extent(axis));
        let shared = [batch, groups, heads / groups.max(1), cells, depth];
        let keys = keys.transpose(1, 2).unsqueeze(2).broadcast_to(shared).flatten(1, 2);
        let raw = query.transpose(1, 2).linear(keys) * scale;
        let capped = cap.map_or(raw, |cap| (raw / cap).tanh() * cap);
        let mut masked = mask.map_or(capped, |mask| capped + mask.transpose(1, 2));
        if let Some([start, end]) = seen.map(|seen| seen.unsqueeze(1).chunk(-1)) {
            let cells = c.g.arange(cells);
            masked = (cells.ge(start) & cells.lt(end)).select(masked, f32::NEG_INFINITY);
        }
        outputs.push(c.like(match c.int("qk_matmul_output_mode")? {
            0 => raw,
            1 => capped,
            2 => masked,
            3 => masked.softmax(),
            mode => refuse!("qk_matmul_output_mode = {mode}"),
        })?);
    }
    Ok(outputs)
}
