//! ONNX Runtime's own forms of attention and rotary embeddings.

use super::attention::{
    after_past, like_input, mask_layout, ranges, rotated, split_heads, tokens_first,
};
use super::matmul::product;
use super::shape::pad_axis;
use super::{Op, op};
use crate::onnx::call::{Call, Outputs};
use crate::onnx::value::held_as;
use crate::onnx::{ensure, refuse};
use crate::{Attention, DType, Result, Tensor};

pub(super) const OPS: &[Op] = &[
    op(
        "com.microsoft.Attention",
        6,
        "num_heads:int scale=0.0 mask_filter_value=-10000.0 unidirectional=0 qkv_hidden_sizes:ints",
        projected,
    ),
    op(
        "com.microsoft.MultiHeadAttention",
        8,
        "num_heads:int scale=0.0 mask_filter_value=-10000.0 unidirectional=0",
        multi_head,
    )
    .refuses("packed queries, keys or values"),
    op(
        "com.microsoft.GroupQueryAttention",
        12,
        "num_heads:int kv_num_heads:int scale=0.0 softcap=0.0 local_window_size=-1 do_rotary=0 \
         rotary_interleaved=0 smooth_softmax=0",
        grouped,
    )
    .on_host(&[6]),
    op(
        "com.microsoft.RotaryEmbedding",
        4,
        "num_heads=0 rotary_embedding_dim=0 interleaved=0 scale=1.0 is_packed_batching=0",
        rotary,
    )
    .refuses("`scale`, `is_packed_batching`"),
];

fn scaled<'g>(c: &Call<'_, 'g>) -> Result<Attention<'g>> {
    let scale = c.float("scale")?;
    Ok(if scale == 0.0 { Attention::new() } else { Attention::new().scale(scale) })
}

/// What the two ungrouped operators share. `masks` are their inputs for padding and for a bias.
fn attend<'g>(
    c: &Call<'_, 'g>,
    [query, keys, values]: [Tensor<'g>; 3],
    masks: [usize; 2],
) -> Result<Tensor<'g>> {
    let (batch, cells, low) =
        (query.extent(0), c.g.arange(keys.extent(1)), c.float("mask_filter_value")?);
    let padding = match c.optional(masks[0])? {
        None => None,
        Some(mask) => Some(match mask.shape()[..] {
            [len] if len == batch => cells.lt(mask.reshape([batch, 1, 1, 1])),
            [len] if len == 2 * batch => {
                let [end, start] = mask.reshape([len, 1, 1, 1]).chunk(0);
                cells.lt(end) & cells.ge(start)
            }
            [_, _] => mask.gt(0).unsqueeze(1).unsqueeze(1),
            [_, _, _] => mask.gt(0).unsqueeze(2),
            _ => refuse!("a mask of the shape {}", mask.shape()),
        }),
    };
    let added = padding
        .map(|shows| shows.select(0.0, low))
        .into_iter()
        .chain(c.optional(masks[1])?.map(mask_layout));
    let options = if c.flag("unidirectional")? { scaled(c)?.causal() } else { scaled(c)? };
    let options = added.reduce(|a, b| a + b).map_or(options, |mask| options.mask(mask));
    Ok(query.attention(keys, values, options).flatten(2, 3))
}

fn projected<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let all = product(c, c.input(0)?, 1, false)?;
    let (all, heads) = (c.optional(2)?.map_or(all, |bias| all + bias), c.count("num_heads")?);
    let sizes = match c.int_list("qkv_hidden_sizes") {
        Ok(_) => c.counts("qkv_hidden_sizes", 3, 1)?,
        Err(_) => vec![all.extent(-1) / 3; 3],
    };
    let [query, keys, values] =
        all.split(-1, [sizes[0], sizes[1], sizes[2]]).map(|it| split_heads(it, heads));
    let past = c.optional(4)?.map(|both| both.chunk::<2>(0).map(|it| it.squeeze(0)));
    let [keys, values] = [0, 1].map(|at| after_past(c, past.map(|it| it[at]), [keys, values][at]));
    let mut outputs = c.one(attend(c, [query, keys, values], [3, 5])?)?;
    if c.wants(1) {
        outputs.push(c.like(c.g.stack(&[keys, values], 0).transpose(2, 3))?);
    }
    Ok(outputs)
}

fn multi_head<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    if !c.has(2) || c.shape(0)?.len() != 3 {
        refuse!("a packed input");
    }
    let (mut parts, mut start) = ([c.input(0)?; 3], 0);
    for (at, part) in parts.iter_mut().enumerate() {
        *part = tokens_first(c, at, "num_heads")?;
        let [heads, depth] = [part.extent(2), part.extent(3)];
        // Keys and values that come with their heads apart are those of an earlier step.
        if let Some(bias) = c.optional(3)?.filter(|_| c.shape(at).is_ok_and(|it| it.len() == 3)) {
            *part = *part + bias.slice(0, start..start + heads * depth).reshape([heads, depth]);
        }
        start += heads * depth;
    }
    let [keys, values] =
        [after_past(c, c.optional(6)?, parts[1]), after_past(c, c.optional(7)?, parts[2])];
    let y = attend(c, [parts[0], keys, values], [4, 5])?;
    [y, keys.transpose(1, 2), values.transpose(1, 2)].map(|it| c.like(it)).into_iter().collect()
}

fn grouped<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let ([batch, tokens, _], heads, groups) =
        (c.dims(0)?, c.count("num_heads")?, c.count("kv_num_heads")?);
    let [mut query, mut keys, values] = match c.has(1) {
        true => [
            tokens_first(c, 0, "num_heads")?,
            tokens_first(c, 1, "kv_num_heads")?,
            tokens_first(c, 2, "kv_num_heads")?,
        ],
        false => split_heads(c.floats(0)?, heads + 2 * groups).split(2, [heads, groups, groups]),
    };
    let total = c.scalar(6)?;
    ensure!((tokens as i64..1 << 30).contains(&total), "its total length is {total}");
    let lens = held_as(c.input(5)?, DType::I32).reshape([batch, 1]) + 1;
    // A first prompt starts at 0, and its shorter sequences are padded at the end.
    let zeros = c.g.constant(&[0], []).broadcast_to([batch, 1]);
    let starts = if total as usize == tokens { zeros } else { lens - tokens as i32 };
    let positions = starts + c.g.arange(tokens);
    if c.flag("do_rotary")? {
        let ids = c.optional(9)?.unwrap_or(positions);
        let (angles, is_interleaved) =
            ([c.input(7)?.get_rows(ids), c.input(8)?.get_rows(ids)], c.flag("rotary_interleaved")?);
        [query, keys] = [query, keys].map(|it| rotated(it, angles, is_interleaved));
    }

    let present = |past: Option<Tensor<'g>>, new: Tensor<'g>| {
        let kept = past.map_or(0, |past| past.extent(2));
        let (cells, zero) = (kept.max(total as usize), c.g.full([], 0.0));
        let offsets = (c.g.arange(cells) - starts).reshape([batch, 1, cells, 1]);
        let ids = offsets.lt(tokens as i32).select(offsets, -1).broadcast_to([
            batch,
            groups,
            cells,
            new.extent(3),
        ]);
        let old = past.map_or(Ok(zero), |past| pad_axis(past, 2, [0, (cells - kept) as i64], zero));
        old.map(|old| offsets.lt(0).select(old, new.transpose(1, 2).gather(2, ids)))
    };
    let [keys, values] = [present(c.optional(3)?, keys)?, present(c.optional(4)?, values)?];

    let window = Some(c.int("local_window_size")?).filter(|&keys| keys > 0).map(|keys| keys - 1);
    let mut options = scaled(c)?.ranges(ranges(positions, [window, Some(0)], lens));
    if c.float("softcap")? > 0.0 {
        options = options.soft_cap(c.float("softcap")?);
    }
    if let Some(bias) = c.optional(10)? {
        let missing = keys.extent(2) as i64 - bias.extent(-1) as i64;
        options = options.mask(pad_axis(mask_layout(bias), 3, [0, missing], c.g.full([], 0.0))?);
    }
    if let Some(sinks) =
        c.optional(11)?.or((c.int("smooth_softmax")? == 1).then(|| c.g.full([heads], 0.0)))
    {
        options = options.sinks(sinks);
    }
    let y = query.attention(keys.transpose(1, 2), values.transpose(1, 2), options).flatten(2, 3);
    [y, keys, values].map(|it| c.like(it)).into_iter().collect()
}

fn rotary<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    if c.float("scale")? != 1.0 || c.flag("is_packed_batching")? {
        refuse!("a scale or packed batching");
    }
    let ([_, pairs], shape) = (c.dims(2)?, c.shape(0)?);
    let x = match (shape, c.int("num_heads")?) {
        (&[_, _, width], 0) => split_heads(c.floats(0)?, (width / (2 * pairs).max(1)).max(1)),
        _ => tokens_first(c, 0, "num_heads")?,
    };
    let ids = held_as(c.input(1)?, DType::I32);
    let is_offset = c.value(1)?.shape.elements() == 1;
    let ids = if is_offset { ids.reshape([1, 1]) + c.g.arange(x.extent(1)) } else { ids };
    let pairs = c.count("rotary_embedding_dim").map_or(pairs, |len| len / 2);
    let angles = [c.input(2)?, c.input(3)?].map(|table| table.get_rows(ids).slice(-1, ..pairs));
    c.one(like_input(c, rotated(x, angles, c.flag("interleaved")?))?)
}
