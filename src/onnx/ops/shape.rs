//! Operators that move elements and compute nothing.

use super::{ANY, Op, Run, op, row};
use crate::onnx::array::{Array, Type, check_shape};
use crate::onnx::call::{Call, Outputs, axes, concat, known, to_shape};
use crate::onnx::value::Value;
use crate::onnx::{ensure, refuse};
use crate::{Padding, Result, Shape, Tensor};

pub(super) const OPS: &[Op] = &[
    row("Identity", 1, "", Run::Unfolded(|c| Ok(vec![c.value(0)?.clone()]))),
    row(
        "Shape",
        1,
        "start=0 end:int",
        Run::Unfolded(|c| {
            let shape = c.shape(0)?;
            let [start, end] = [c.int("start")?, c.int("end").unwrap_or(i64::MAX)]
                .map(|at| from_end(at, shape.len()).clamp(0, shape.len() as i64) as usize);
            known(Array::list(shape[start..end.max(start)].iter().copied()))
        }),
    ),
    row(
        "Size",
        1,
        "",
        Run::Unfolded(|c| known(Array::list([c.value(0)?.shape.elements()]).reshaped([]))),
    ),
    op("Reshape", 2, "allowzero=0", reshape).on_host(&[1]),
    op("Flatten", 1, "axis=1", |c| {
        let shape = c.shape(0)?;
        let at = if c.int("axis")? == shape.len() as i64 { shape.len() } else { c.axis()? };
        c.reshaped([&shape[..at], &shape[at..]].map(|part| part.iter().product()).into())
    }),
    op("Squeeze", 2, "axes:ints", |c| {
        let shape = c.shape(0)?;
        let listed = c.list("axes", 1)?.map(|list| axes(&list, shape.len())).transpose()?;
        let goes = |at: &usize| listed.as_ref().map_or(shape[*at] == 1, |axes| axes.contains(at));
        c.reshaped((0..shape.len()).filter(|at| !goes(at)).map(|at| shape[at]).collect())
    })
    .on_host(&[1]),
    op("Unsqueeze", 2, "axes:ints", |c| {
        let (mut old, list) = (c.shape(0)?.iter(), c.list("axes", 1)?.unwrap_or_default());
        let rank = old.len() + list.len();
        ensure!(rank <= Shape::MAX_RANK, "its result has more than {} axes", Shape::MAX_RANK);
        let new = axes(&list, rank)?;
        let extent = |at| if new.contains(&at) { 1 } else { old.next().copied().unwrap_or(1) };
        c.reshaped((0..rank).map(extent).collect())
    })
    .on_host(&[1]),
    op("Transpose", 1, "perm:ints", |c| {
        let rank = c.shape(0)?.len();
        let order =
            c.int_list("perm").map_or(Ok((0..rank).rev().collect()), |it| axes(it, rank))?;
        c.one(c.input(0)?.permute(order))
    }),
    op("Expand", 2, "", |c| {
        let shape = broadcast(c.shape(0)?, &to_shape(&c.array(1)?.ints())?)?;
        c.one(c.input(0)?.broadcast_to(shape))
    })
    .on_host(&[1]),
    op("Tile", 2, "", |c| {
        let (shape, counts) = (c.shape(0)?, to_shape(&c.array(1)?.ints())?);
        ensure!(
            shape.len() == counts.len(),
            "it has {} counts for {} axes",
            counts.len(),
            shape.len()
        );
        c.one(c.input(0)?.repeat(&counts[..]))
    })
    .on_host(&[1]),
    op("Concat", ANY, "axis:int", join),
    op("Split", 2, "axis=0 split:ints num_outputs:int", |c| {
        let (at, count) = (c.axis()?, c.outputs.len().max(1));
        let sizes = c.list("split", 1)?;
        split(
            c,
            at,
            &sizes.unwrap_or(even_sizes(c.shape(0)?[at], c.shape(0)?[at].div_ceil(count), count)),
        )
    })
    .on_host(&[1]),
    op("Slice", 5, "starts:ints ends:ints axes:ints", slice).on_host(&[1, 2, 3, 4]),
    op("Pad", 4, "mode=constant pads:ints value=0.0", pad).on_host(&[1, 3]),
    op("CenterCropPad", 2, "axes:ints", |c| {
        let (shape, sizes) = (c.shape(0)?, to_shape(&c.array(1)?.ints())?);
        let listed = listed_axes(c.int_list("axes").ok(), shape.len(), sizes.len())?;
        let mut x = c.input(0)?;
        for (at, &size) in listed.into_iter().zip(&sizes[..]) {
            let extra = size as i64 - shape[at] as i64;
            x = pad_axis(x, at, [extra / 2, extra - extra / 2], c.g.constant(&[0], []))?;
        }
        c.one(x)
    })
    .on_host(&[1]),
    op("Trilu", 2, "upper=1", |c| {
        let x = c.input(0)?;
        let offsets = c.g.arange(x.extent(-1)) - c.g.arange(x.extent(-2)).unsqueeze(1);
        let diagonal = c.optional(1)?.map_or(c.g.constant(&[0], []), |k| k.reshape([]));
        c.one(
            if c.flag("upper")? { offsets.ge(diagonal) } else { offsets.le(diagonal) }.select(x, 0),
        )
    }),
    op("DepthToSpace", 1, "blocksize:int mode=DCR", |c| {
        let ([n, channels, height, width], size) = (c.dims(0)?, c.count("blocksize")?);
        let (x, depth) = (c.input(0)?, channels / (size * size));
        let blocks = match is_depth_first(c)? {
            true => x.reshape([n, size, size, depth, height, width]).permute([0, 3, 4, 1, 5, 2]),
            false => x.reshape([n, depth, size, size, height, width]).permute([0, 1, 4, 2, 5, 3]),
        };
        c.one(blocks.reshape([n, depth, height * size, width * size]))
    }),
    op("SpaceToDepth", 1, "blocksize:int mode=DCR", |c| {
        let ([n, channels, height, width], size) = (c.dims(0)?, c.count("blocksize")?);
        let (rows, columns) = (height / size, width / size);
        let blocks = c.input(0)?.reshape([n, channels, rows, size, columns, size]);
        let order = if is_depth_first(c)? { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
        c.one(blocks.permute(order).reshape([
            n,
            channels.saturating_mul(size * size),
            rows,
            columns,
        ]))
    }),
];

fn from_end(position: i64, len: usize) -> i64 {
    if position < 0 { position.saturating_add(len as i64) } else { position }
}

/// The axes of a list with `len` entries, which are the first ones unless they are named.
pub(super) fn listed_axes(list: Option<&[i64]>, rank: usize, len: usize) -> Result<Vec<usize>> {
    let axes = list.map_or(Ok((0..len.min(rank)).collect()), |list| axes(list, rank))?;
    ensure!(axes.len() == len, "it has {len} entries for {} axes", axes.len());
    Ok(axes)
}

pub(super) fn broadcast(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let rank = a.len().max(b.len());
    let extent =
        |shape: &[usize], at: usize| (at + shape.len()).checked_sub(rank).map_or(1, |at| shape[at]);
    let common = |at| match (extent(a, at), extent(b, at)) {
        (1, extent) | (extent, 1) => Ok(extent),
        (x, y) => {
            ensure!(x == y, "{a:?} and {b:?} do not broadcast");
            Ok(x)
        }
    };
    let shape = (0..rank).map(common).collect::<Result<Vec<_>>>()?;
    check_shape(&shape[..].into())?;
    Ok(shape)
}

fn is_depth_first(c: &Call<'_, '_>) -> Result<bool> {
    match c.text("mode")? {
        mode @ ("DCR" | "CRD") => Ok(mode == "DCR"),
        other => refuse!("the mode {other:?}"),
    }
}

fn reshape<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (old, mut extents) = (&c.value(0)?.shape, c.array(1)?.ints());
    if !c.flag("allowzero")? {
        let copied = extents.iter_mut().zip(&old[..]).filter(|(new, _)| **new == 0);
        copied.for_each(|(new, &old)| *new = old as i64);
    }
    if let Some(at) = extents.iter().position(|&extent| extent == -1) {
        extents[at] = 1;
        let rest = to_shape(&extents)?;
        // An empty tensor keeps its other extents, as in onnxruntime.
        let filled = |shape: &Shape| shape.iter().filter(|&&it| it > 0).product::<usize>();
        extents[at] =
            old.elements().checked_div(rest.elements()).unwrap_or(filled(old) / filled(&rest))
                as i64;
    }
    c.reshaped(to_shape(&extents)?)
}

fn join<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (at, count) = (c.axis()?, c.values.len());
    let values = (0..count).map(|at| c.value(at)).collect::<Result<Vec<_>>>()?;
    // Most nodes that are folded assemble a shape, and a program for each would take long.
    let list = |value: &&Value<'g>| {
        value.array().filter(|it| it.kind == Type::I64 && it.shape.len() == 1).map(Array::ints)
    };
    if let Some(lists) = values.iter().map(list).collect::<Option<Vec<_>>>() {
        let all = lists.concat();
        return known(Array::from_ints(Type::I64, [all.len()], &all));
    }
    // An empty part may have any shape.
    let is_needed = |part: usize| {
        values[part].shape.elements() > 0 || values.iter().all(|it| it.shape.elements() == 0)
    };
    let parts = (0..count).filter(|&part| is_needed(part)).map(|part| c.input(part));
    c.one(concat(c.g, &parts.collect::<Result<Vec<_>>>()?, at))
}

/// `count` parts of `size`, but for the last ones, which have what is left.
pub(super) fn even_sizes(len: usize, size: usize, count: usize) -> Vec<i64> {
    (0..count).map(|part| size.min(len.saturating_sub(part * size)) as i64).collect()
}

pub(super) fn split<'g>(c: &Call<'_, 'g>, at: usize, sizes: &[i64]) -> Outputs<'g> {
    let (x, len, mut end) = (c.input(0)?, c.shape(0)?[at] as i64, 0);
    let are_valid = sizes.iter().all(|size| (0..=len).contains(size));
    ensure!(are_valid && sizes.iter().sum::<i64>() == len, "{sizes:?} do not add up to {len}");
    let part = |&size: &i64| {
        end += size as usize;
        c.like(x.slice(at as isize, end - size as usize..end))
    };
    sizes.iter().map(part).collect()
}

fn slice<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let [starts, ends] = [c.list("starts", 1)?, c.list("ends", 2)?].map(Option::unwrap_or_default);
    let (shape, count) = (c.shape(0)?, starts.len());
    let listed = listed_axes(c.list("axes", 3)?.as_deref(), shape.len(), count)?;
    let steps = c.list("steps", 4)?.unwrap_or(vec![1; count]);
    ensure!(ends.len() == count && steps.len() == count, "its lists differ in length");
    let mut x = c.input(0)?;
    for (i, at) in listed.into_iter().enumerate() {
        let (len, step) = (shape[at] as i64, steps[i].unsigned_abs().min(1 << 40) as usize);
        ensure!(step > 0, "a step is 0");
        let [mut start, mut end] = [starts[i], ends[i]].map(|it| from_end(it, shape[at]));
        if steps[i] < 0 && len > 0 {
            x = x.flip([at as isize]);
            (start, end) = (len - 1 - start.clamp(0, len - 1), len - 1 - end.clamp(-1, len - 1));
        }
        let start = start.clamp(0, len);
        x = x.slice_by(at as isize, start as usize..end.clamp(start, len) as usize, step);
    }
    c.one(x)
}

fn pad<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (shape, pads) = (c.shape(0)?, c.list("pads", 1)?.unwrap_or_default());
    let count = pads.len() / 2;
    let listed = listed_axes(c.list("axes", 3)?.as_deref(), shape.len(), count)?;
    ensure!(pads.iter().all(|pad| pad.unsigned_abs() < 1 << 28), "its pads are {pads:?}");
    let given = c.optional(2)?.filter(|value| value.shape().elements() > 0);
    let mut x = c.input(0)?;
    let filler = match given {
        Some(value) => value.reshape([]),
        None if c.kind(0)?.is_float() => c.g.full([], c.float("value")?),
        None => c.g.constant(&[0], []),
    };
    for (i, at) in
        listed.into_iter().enumerate().filter(|(i, _)| pads[*i] != 0 || pads[count + i] != 0)
    {
        let [before, after] = [pads[i], pads[count + i]];
        let mode = c.text("mode")?;
        if mode == "constant" {
            x = pad_axis(x, at, [before, after], filler)?;
            continue;
        }
        // Negative amounts crop first.
        x = pad_axis(x, at, [before.min(0), after.min(0)], filler)?;
        let len = x.extent(at as isize) as i64;
        ensure!(len > 0, "an empty axis cannot be padded in the mode {mode:?}");
        let places =
            c.g.arange((len + before.max(0) + after.max(0)) as usize) - before.max(0) as i32;
        let (last, period) = (len as i32 - 1, (2 * (len - 1)).max(1) as i32);
        let sources = match mode {
            "edge" => places,
            "wrap" => places.remainder(last + 1),
            "reflect" => -(places.remainder(period) - last).abs() + last,
            other => refuse!("the mode {other:?}"),
        };
        x = x.take(at as isize, sources.clamp(0, last));
    }
    c.one(x)
}

/// Adds a scalar before and after along one axis. A negative amount crops.
pub(super) fn pad_axis<'g>(
    x: Tensor<'g>,
    at: usize,
    [before, after]: [i64; 2],
    filler: Tensor<'g>,
) -> Result<Tensor<'g>> {
    let (g, len) = (x.graph(), x.extent(at as isize) as i64);
    g.check()?;
    let (total, start) = (before + len + after, (-before).clamp(0, len));
    ensure!(total >= 0, "{len} elements are too few to crop");
    let end = (len + after).clamp(start, len);
    let (kept, before) =
        (x.slice(at as isize, start as usize..end as usize), before.clamp(0, total));
    let after = total - before - (end - start);
    let border = |amount: i64| {
        let mut shape = x.shape().to_vec();
        shape[at] = amount as usize;
        filler.cast(x.dtype()).broadcast_to(shape)
    };
    let parts =
        [(before > 0).then(|| border(before)), Some(kept), (after > 0).then(|| border(after))];
    Ok(match Vec::from_iter(parts.into_iter().flatten())[..] {
        [only] => only,
        ref parts => g.concat(parts, at as isize),
    })
}

/// Adds a number on both sides of each of the last axes.
pub(super) fn pad_with<'g>(x: Tensor<'g>, amounts: &[[usize; 2]], filler: f32) -> Tensor<'g> {
    if amounts.as_flattened().iter().all(|&amount| amount == 0) {
        return x;
    }
    x.pad(amounts, Padding::Constant(filler))
}
