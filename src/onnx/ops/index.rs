//! Reading and writing by index. A negative index counts from the end, and one that is still
//! outside its axis fails the run.

use super::{Op, op};
use crate::onnx::array::{Array, Type};
use crate::onnx::call::{Call, Outputs, axis, held_alike, known, typed, wrapped};
use crate::onnx::value::{Value, held_as};
use crate::onnx::{ensure, refuse};
use crate::{DType, Result, Tensor};

pub(super) const OPS: &[Op] = &[
    op("Gather", 2, "axis=0", gather),
    op("GatherElements", 2, "axis=0", |c| {
        let at = c.axis()?;
        c.one(c.input(0)?.gather(at as isize, positions(c, 1, c.shape(0)?[at])?))
    }),
    op("GatherND", 2, "batch_dims=0", |c| {
        let (table, ids, shape) = addressed(c, c.int("batch_dims")?)?;
        c.one(table.get_rows(ids).reshape(shape))
    }),
    op("ScatterND", 3, "reduction=none", |c| {
        let (table, ids, _) = addressed(c, 0)?;
        let updates = c.input(2)?.reshape([ids.extent(0), table.extent(1)]);
        c.one(scatter(c.text("reduction")?, table, ids, updates, c)?.reshape(c.shape(0)?))
    }),
    op("ScatterElements", 3, "axis=0 reduction=none", scatter_elements),
    op("Scatter", 3, "axis=0 reduction=none", scatter_elements),
    op("TensorScatter", 3, "axis=-2 mode=linear", tensor_scatter),
    op("OneHot", 3, "axis=-1", |c| {
        let (depth, at) = (c.scalar(1)?, axis(c.int("axis")?, c.shape(0)?.len() + 1)?);
        ensure!((1..1 << 31).contains(&depth), "its depth is {depth}");
        let ids = held_as(c.input(0)?, DType::I32).unsqueeze(at as isize);
        let mut shape = vec![1; c.shape(0)?.len() + 1 - at];
        shape[0] = depth as usize;
        let is_hot =
            ids.lt(0).select(ids + depth as i32, ids).equals(c.g.arange(shape[0]).reshape(shape));
        let [off, on] = c.input(2)?.reshape([2]).chunk(0);
        typed(is_hot.select(on, off), c.kind(2)?)
    })
    .on_host(&[1]),
    op("ReverseSequence", 2, "batch_axis=1 time_axis=0", |c| {
        let (shape, time) = (c.shape(0)?, axis(c.int("time_axis")?, 2)?);
        ensure!(shape.len() >= 2 && axis(c.int("batch_axis")?, 2)? != time, "its axes are wrong");
        let along = |x: Tensor<'_>, at: usize| {
            Vec::from_iter((0..shape.len()).map(|it| if it == at { x.extent(0) } else { 1 }))
        };
        let (steps, lens) = (c.g.arange(shape[time]), held_as(c.input(1)?, DType::I32));
        let (steps, lens) =
            (steps.reshape(along(steps, time)), lens.reshape(along(lens, 1 - time)));
        let sources = steps.lt(lens).select(lens - 1 - steps, steps).broadcast_to(shape);
        c.one(c.input(0)?.gather(time as isize, sources))
    }),
];

/// An input's indices into an axis of `len`, as `I32` counted from the front.
pub(super) fn positions<'g>(c: &Call<'_, 'g>, input: usize, len: usize) -> Result<Tensor<'g>> {
    ensure!(!c.kind(input)?.is_float(), "its indices are not integers");
    let Some(array) = c.value(input)?.array() else { return Ok(from_front(c.input(input)?, len)) };
    let given = array.ints();
    let ids = given.iter().map(|&id| Ok(position(id, len)? as i64)).collect::<Result<Vec<_>>>()?;
    let array =
        if ids == given { array.clone() } else { Array::from_ints(Type::I64, &array.shape, &ids) };
    c.builder.tensor(&Value::known(array))
}

fn position(id: i64, len: usize) -> Result<usize> {
    let len = len as i64;
    ensure!((-len..len).contains(&id), "the index {id} is outside an axis of {len}");
    Ok(id.rem_euclid(len) as usize)
}

/// An index before the start becomes one past the end.
pub(super) fn from_front(ids: Tensor<'_>, len: usize) -> Tensor<'_> {
    let (ids, len) = (held_as(ids, DType::I32), i32::try_from(len).unwrap_or(i32::MAX));
    ids.lt(0).select(ids.lt(-len).select(len, ids + len), ids)
}

fn gather<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (at, shape, ids) = (c.axis()?, c.shape(0)?, c.value(1)?);
    let result = [&shape[..at], &ids.shape[..], &shape[at + 1..]].concat();
    if let Some(array) = ids.array().filter(|array| array.len() == 1) {
        let id = position(array.ints()[0], shape[at])?;
        if let Some(table) = c.value(0)?.array().filter(|_| at == 0) {
            let size = table.bytes.len() / shape[0];
            return known(Array::new(
                table.kind,
                table.dtype,
                result,
                table.bytes.slice(id * size..(id + 1) * size),
            ));
        }
        return c.one(c.input(0)?.slice(at as isize, id..=id).reshape(result));
    }
    // A table of bytes is looked up as it is, and only the result is widened.
    c.one(c.builder.stored(c.value(0)?)?.take(at as isize, positions(c, 1, shape[at])?))
}

/// The data as a table, the row that each tuple of indices addresses, and the shape of those rows.
fn addressed<'g>(c: &Call<'_, 'g>, batches: i64) -> Result<(Tensor<'g>, Tensor<'g>, Vec<usize>)> {
    let (shape, Some((&depth, tuples))) = (c.shape(0)?, c.shape(1)?.split_last()) else {
        refuse!("a scalar of indices");
    };
    let batches = usize::try_from(batches).unwrap_or(usize::MAX);
    ensure!(
        batches <= tuples.len()
            && batches + depth <= shape.len()
            && tuples[..batches] == shape[..batches],
        "the indices {} do not suit the data {}",
        c.value(1)?.shape,
        c.value(0)?.shape
    );
    let (outer, inner) = shape.split_at(batches + depth);
    let [rows, count, groups] =
        [outer, tuples, &shape[..batches]].map(|axes| axes.iter().product::<usize>());
    ensure!(rows < 1 << 31, "its data has too many entries");
    let given = c.input(1)?.reshape([count, depth]);
    let mut ids = c.g.arange(count).floor_div((count / groups.max(1)).max(1) as i32);
    let mut is_inside = ids.ge(0);
    for (column, &len) in outer[batches..].iter().enumerate() {
        let id = from_front(given.slice(1, column..=column).reshape([count]), len);
        (ids, is_inside) = (ids * len as i32 + id, is_inside & id.lt(len as i32));
    }
    let table = c.input(0)?.reshape([rows, inner.iter().product()]);
    Ok((table, is_inside.select(ids, rows as i32), [tuples, inner].concat()))
}

/// Writes `updates (n, len)` to the rows `ids (n)` of `table`.
pub(super) fn scatter<'g>(
    reduction: &str,
    table: Tensor<'g>,
    ids: Tensor<'g>,
    updates: Tensor<'g>,
    c: &Call<'_, 'g>,
) -> Result<Tensor<'g>> {
    let (g, rows, count) = (c.g, table.extent(0), ids.extent(0));
    if count == 0 || table.shape().elements() == 0 {
        return Ok(table);
    }
    let (is_float, mut both) = (c.kind(0)?.is_float(), held_alike(&[table, updates]));
    if c.kind(0)? == Type::I64 && reduction != "none" {
        both.iter_mut().for_each(|it| *it = held_as(*it, DType::I64));
    }
    let (table, updates) = (both[0], both[1]);
    let last = g.constant(&[-1], []).broadcast_to([rows]).scatter(0, ids, g.arange(count));
    let sums = || table + held_as(updates, DType::F32).index_add(ids, rows);
    let join: fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g> = match reduction {
        "none" => return Ok(last.ge(0).unsqueeze(1).select(updates.get_rows(last), table)),
        "add" if is_float => return Ok(sums()),
        "mean" if is_float => {
            return Ok(sums() / (g.full([count, 1], 1.0).index_add(ids, rows) + 1.0));
        }
        "add" => |a, b| a + b,
        "mul" => |a, b| a * b,
        "max" => Tensor::maximum,
        "min" => Tensor::minimum,
        other => refuse!("the reduction {other:?} of this type"),
    };

    // Sorted by row, each update takes in those before it that go to the same row.
    let (sorted, order) = ids.sort(0);
    let (mut totals, places) = (updates.get_rows(order), g.arange(count));
    for distance in (0..usize::BITS).map(|bit| 1_usize << bit).take_while(|&it| it < count) {
        let earlier = (places - distance as i32).clamp(-1, count as i32 - 1);
        let joins = earlier.ge(0) & sorted.get_rows(earlier).equals(sorted);
        totals = joins.unsqueeze(1).select(join(totals.get_rows(earlier), totals), totals);
    }
    let last = g.constant(&[-1], []).broadcast_to([rows]).scatter(0, sorted, places);
    let joined = last.ge(0).unsqueeze(1).select(join(table, totals.get_rows(last)), table);
    Ok(wrapped(joined, c.kind(0)?))
}

fn scatter_elements<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (at, shape, extents) = (c.axis()?, c.shape(0)?, c.shape(1)?);
    let fits = |axis: usize| axis == at || extents[axis] <= shape[axis];
    ensure!(
        extents.len() == shape.len() && (0..shape.len()).all(fits),
        "its indices do not suit its data"
    );
    let [rows, count] = [shape, extents].map(|axes| axes.iter().product::<usize>());
    ensure!(rows < 1 << 31, "its data has too many elements");
    let given = positions(c, 1, shape[at])?;
    let mut ids = c.g.constant(&[0], []);
    for axis in 0..shape.len() {
        let own =
            c.g.arange(extents[axis])
                .reshape([&[extents[axis]], &vec![1; shape.len() - axis - 1][..]].concat());
        ids = ids * shape[axis] as i32 + if axis == at { given } else { own };
    }
    let ids = given.lt(shape[at] as i32).select(ids, rows as i32).reshape([count]);
    let [table, updates] = [c.input(0)?.reshape([rows, 1]), c.input(2)?.reshape([count, 1])];
    c.one(scatter(c.text("reduction")?, table, ids, updates, c)?.reshape(shape))
}

fn tensor_scatter<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (at, shape) = (c.axis()?, c.shape(0)?);
    ensure!(at > 0 && c.shape(1)?.len() == shape.len(), "its update does not suit its cache");
    let spread = |x: Tensor<'g>, axis: usize| {
        x.reshape([&[shape[axis]], &vec![1; shape.len() - axis - 1][..]].concat())
    };
    let starts =
        c.optional(2)?.map_or(c.g.constant(&[0], []), |it| spread(held_as(it, DType::I32), 0));
    let offsets = spread(c.g.arange(shape[at]), at) - starts;
    let offsets = match c.text("mode")? {
        "linear" => offsets,
        "circular" => offsets.remainder(shape[at] as i32),
        other => refuse!("the mode {other:?}"),
    };
    let is_new = offsets.ge(0) & offsets.lt(c.shape(1)?[at] as i32);
    let new = c.input(1)?.gather(at as isize, is_new.select(offsets, -1).broadcast_to(shape));
    c.one(is_new.select(new, c.input(0)?))
}
