//! Reads and writes by index, and writes into a part of a tensor.

use vkgraph::{DType, Result, Tensor};

use super::call::{Call, tiled};
use super::{Operation, gives, writes};
use crate::require;
use crate::split::View;
use crate::translate::{Strided, storage};

pub const OPS: &[Operation] = &[
    gives("GET_ROWS", get_rows),
    writes("SET_ROWS", set_rows),
    gives("ADD_ID", |c| {
        Ok(c.floats(0)? + c.floats(1)?.flatten(0, 2).get_rows(c.tensor(2)?.flatten(0, 2)))
    }),
    writes("SET", |c| update(c, |_| c.storage(1))),
    writes("ACC", |c| update(c, |old| Ok(old + c.floats(1)?))),
    gives("GET_REL_POS", |c| {
        let ([_, queries, keys, _], g) = (c.shape, c.graph);
        let distances = g.arange(queries).unsqueeze(1) - g.arange(keys) + (keys as i32 - 1);
        Ok(c.tensor(0)?.flatten(0, 2).get_rows(distances))
    }),
    gives("ADD_REL_POS", |c| {
        let [a, b, d, side] = c.shape_of(1)?;
        let [across, down] = [c.floats(1)?, c.floats(2)?].map(|x| x.reshape([a * b * d, side]));
        Ok(c.floats(0)?.reshape([a * b * d, side, side]) + down.unsqueeze(2) + across.unsqueeze(1))
    }),
];

/// `(A, B, rows, len)` and ids `(1, A, B, n)`.
fn get_rows<'g>(c: &Call<'_, 'g>) -> Result<Tensor<'g>> {
    let ([a, b, rows, len], count) = (c.shape_of(0)?, c.shape[2]);
    let (table, ids) = (c.tensor(0)?, c.tensor(1)?.reshape([a * b, count]));
    if len == 1 {
        return Ok(table.reshape([a * b, rows]).take_along_rows(ids));
    }
    // A quantized tensor cannot be copied as it is.
    let is_flat = c.view(0)?.is_contiguous() || a * b == 1;
    let table = if is_flat { table } else { table.contiguous() };
    Ok(table
        .reshape([a * b * rows, len])
        .get_rows(shifted(ids, (0..a * b).map(|batch| batch * rows))?))
}

/// Ids `(batches, n)`, each counted from the start of its batch.
fn shifted<'g>(ids: Tensor<'g>, starts: impl Iterator<Item = usize>) -> Result<Tensor<'g>> {
    let starts: Vec<_> = starts.map_while(|start| i32::try_from(start).ok()).collect();
    require!(starts.len() == ids.extent(0), "it has more rows than I32 counts");
    Ok(if starts == [0] { ids } else { ids + ids.graph().constant(&starts, [starts.len(), 1]) })
}

/// Values `(A, B, n, len)` and ids that are tiled to `(1, A, B, n)`.
fn set_rows(c: &Call<'_, '_>) -> Result<()> {
    let (result, shape @ [a, b, count, _]) = (c.node.result, c.shape_of(0)?);
    if shape.contains(&0) {
        return Ok(());
    }
    let len = result.row_bytes() / storage(result.dtype).block_bytes();
    let values = c.stored(c.floats(0)?, shape)?.reshape([a * b * count, len]);
    let ids = tiled(c.tensor(1)?.cast(DType::I32), [1, a, b, count]);
    let ids = ids.broadcast_to([1, a, b, count]).reshape([a * b, count]);
    let rows = result.shape[2];

    if c.translator.split.roots[result.root].is_computed() {
        // A value cannot be written, so each of its rows looks for the one that replaces it.
        let ids = shifted(ids, (0..a * b).map(|batch| batch * rows))?.flatten(0, 1);
        let nowhere = c.graph.constant(&[-1], [1]).broadcast_to([a * b * rows]);
        let sources = nowhere.scatter(0, ids, c.graph.arange(a * b * count));
        let old = c.translator.read_storage(&result)?.reshape([a * b * rows, len]);
        let new = sources.ge(0).unsqueeze(1).select(values.get_rows(sources), old);
        return c.translator.write(&result, &[new.cast(storage(result.dtype))]);
    }

    // All batches are rows of one table, which may have others between them.
    let Strided { strides, offset, .. } = Strided::of(&result)?;
    let step = strides[..3].iter().fold(0, |step, &stride| gcd(step, stride));
    let step = if step == 0 { len } else { step };
    let start = |batch: usize| (batch / b * strides[0] + batch % b * strides[1]) / step;
    let spacing = i32::try_from(strides[2] / step).unwrap_or(i32::MAX);
    let ids = shifted(if spacing > 1 { ids * spacing } else { ids }, (0..a * b).map(start))?;
    let entries = start(a * b - 1) + (rows - 1) * spacing as usize + 1;
    let table = c.translator.whole(result.root)?.as_strided([entries, len], [step, 1], offset);
    table.set_rows(ids.flatten(0, 1), values);
    Ok(())
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The first source, with new elements for a view of it that has the shape of the second.
fn update<'g>(c: &Call<'_, 'g>, new: impl Fn(Tensor<'g>) -> Result<Tensor<'g>>) -> Result<()> {
    let (result, [rows, planes, batches, offset]) = (c.node.result, c.sizes(0)?);
    require!(
        result.is_contiguous() && storage(result.dtype) == result.dtype,
        "its result is not plain"
    );
    if c.view(0)? != result {
        c.give(&[c.storage(0)?])?;
    }
    let strides = [batches, planes, rows, result.dtype.block_bytes()];
    let part = View { shape: c.shape_of(1)?, strides, offset: result.offset + offset, ..result }
        .normalized();
    if part.elements() == 0 {
        return Ok(());
    }
    let values = c.stored(new(c.translator.read(&part)?)?, part.shape)?;
    c.translator.write(&part, &[values.contiguous()])
}
