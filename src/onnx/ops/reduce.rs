//! Reductions, scans and selection along axes.

use super::arithmetic::log1p;
use super::shape::pad_axis;
use super::{Op, op};
use crate::onnx::array::Type;
use crate::onnx::call::{Call, Outputs, axes, axis, concat, typed};
use crate::onnx::ensure;
use crate::onnx::value::{Value, held_as};
use crate::{DType, Result, Tensor};

const fn reduction(name: &'static str, run: super::Translate) -> Op {
    op(name, 2, "axes:ints keepdims=1 noop_with_empty_axes=0", run).on_host(&[1])
}

const ARG: &str = "axis=0 keepdims=1 select_last_index=0";

pub(super) const OPS: &[Op] = &[
    reduction("ReduceSum", |c| reduce(c, |x, at| x.sum(at))),
    reduction("ReduceL1", |c| reduce(c, |x, at| x.abs().sum(at))),
    reduction("ReduceSumSquare", |c| reduce(c, |x, at| (x * x).sum(at))),
    reduction("ReduceL2", |c| reduce(c, |x, at| (x * x).sum(at).cast(DType::F32).sqrt())),
    reduction("ReduceLogSum", |c| reduce(c, |x, at| x.sum(at).cast(DType::F32).log())),
    reduction("ReduceLogSumExp", |c| reduce(c, log_sum_exp)),
    reduction("ReduceMean", |c| reduce(c, mean)),
    reduction("ReduceProd", |c| reduce(c, product)),
    reduction("ReduceMax", |c| extreme(c, Tensor::max, i64::MIN)),
    reduction("ReduceMin", |c| extreme(c, Tensor::min, i64::MAX)),
    op("ArgMax", 1, ARG, |c| position(c, Tensor::argmax_along)),
    op("ArgMin", 1, ARG, |c| position(c, Tensor::argmin_along)),
    op("TopK", 2, "axis=-1 k:int largest=1 sorted=1", top_k)
        .on_host(&[1])
        .refuses("`I64` that is beyond 32 bits, or a result of arithmetic"),
    op("CumSum", 2, "exclusive=0 reverse=0", |c| cumulate(c, 0, |x, at| x.cumsum(at as isize)))
        .on_host(&[1]),
    op("CumProd", 2, "exclusive=0 reverse=0", |c| {
        cumulate(c, 1, |x, at| scan(x, at, |a, b| a * b))
    })
    .on_host(&[1]),
    op("LogCumSumExp", 1, "axis=0", |c| {
        c.one(scan(c.floats(0)?, c.axis()?, |a, b| {
            let most = a.maximum(b);
            most.is_inf().select(most, most + log1p((a.minimum(b) - most).exp()))
        }))
    }),
];

/// In the type that sums and products of it need.
fn summable<'g>(c: &Call<'_, 'g>) -> Result<Tensor<'g>> {
    if c.kind(0)?.is_float() { c.floats(0) } else { c.wide(0) }
}

/// Joins some axes into one, and gives its position.
pub(super) fn joined<'g>(x: Tensor<'g>, shape: &[usize], axes: &[usize]) -> (Tensor<'g>, isize) {
    if let [only] = *axes {
        return (x, only as isize);
    }
    let (gone, kept): (Vec<_>, Vec<_>) = (0..shape.len()).partition(|at| axes.contains(at));
    let len = gone.iter().map(|&at| shape[at]).product();
    let rows = Vec::from_iter(kept.iter().map(|&at| shape[at]).chain([len]));
    (x.permute([kept, gone].concat()).reshape(rows), -1)
}

fn reduce<'g>(c: &Call<'_, 'g>, rule: impl Fn(Tensor<'g>, isize) -> Tensor<'g>) -> Outputs<'g> {
    let (shape, list) = (c.shape(0)?, c.list("axes", 1)?.unwrap_or_default());
    let takes_all = list.is_empty() && !c.flag("noop_with_empty_axes")?;
    let axes = if takes_all { (0..shape.len()).collect() } else { axes(&list, shape.len())? };
    let keeps = c.flag("keepdims")?;
    let extent = |at| if axes.contains(&at) { keeps.then_some(1) } else { Some(shape[at]) };
    let (x, at) = joined(summable(c)?, shape, &axes);
    c.number(rule(x, at).reshape(Vec::from_iter((0..shape.len()).filter_map(extent))))
}

/// Of no elements it is the end of the type's range that is on the side of `far`.
fn extreme<'g>(
    c: &Call<'_, 'g>,
    rule: fn(Tensor<'g>, isize) -> Tensor<'g>,
    far: i64,
) -> Outputs<'g> {
    let kind = c.kind(0)?;
    let nothing = match kind.small_range().map(|it| it.into_inner()) {
        _ if kind.is_float() => c.g.full([], far.signum() as f32 * f32::INFINITY),
        _ if kind == Type::I64 => c.g.constant(&[far], []),
        _ if kind == Type::Bool => c.g.constant(&[i32::from(far > 0)], []),
        range => {
            let (low, high) = range.unwrap_or((i32::MIN, i32::MAX));
            c.g.constant(&[far.clamp(low.into(), high.into()) as i32], [])
        }
    };
    reduce(c, |x, at| {
        let x = if kind == Type::Bool { x.cast(DType::I32) } else { x };
        if x.extent(at) == 0 { x.sum(at) + nothing } else { rule(x, at) }
    })
}

fn mean(x: Tensor<'_>, at: isize) -> Tensor<'_> {
    if x.dtype().is_float() {
        return x.mean(at);
    }
    let (sum, len) = (x.sum(at), x.extent(at) as i32);
    (sum - sum.fmod(len)).floor_div(len)
}

/// `log(sum(exp(x)))` in two terms: the largest element, and the rest. The rest leaves out that
/// element's 1 before it sums, and so stays precise where it is tiny.
fn log_sum_exp_terms(x: Tensor<'_>, at: isize) -> [Tensor<'_>; 2] {
    let x = held_as(x, DType::F32);
    let most = if x.extent(at) == 0 { x.sum(at) } else { x.max(at) };
    let shift = most.is_finite().select(most, 0.0);
    let is_largest = x.equals(shift);
    let others = is_largest.select(0.0, (x - shift).exp()).sum(at);
    [shift, log1p(others + (is_largest.sum(at) - 1.0))]
}

pub(in crate::onnx) fn log_sum_exp(x: Tensor<'_>, at: isize) -> Tensor<'_> {
    let [shift, rest] = log_sum_exp_terms(x, at);
    shift + rest
}

pub(super) fn log_softmax(x: Tensor<'_>, at: isize) -> Tensor<'_> {
    let [shift, rest] = log_sum_exp_terms(x, at);
    x - shift - rest
}

/// Multiplies the two halves until one element is left.
fn product(mut x: Tensor<'_>, at: isize) -> Tensor<'_> {
    while let len @ 2.. = x.extent(at) {
        let pairs = x.slice(at, ..len / 2) * x.slice(at, len / 2..len / 2 * 2);
        x = if len % 2 == 0 {
            pairs
        } else {
            x.graph().concat(&[pairs, x.slice(at, len - 1..)], at)
        };
    }
    if x.extent(at) == 0 { x.sum(at) + 1 } else { x }
}

/// Each element joined with all before it, in steps that double.
fn scan<'g>(
    mut x: Tensor<'g>,
    at: usize,
    join: fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>,
) -> Tensor<'g> {
    let (axis, len) = (at as isize, x.extent(at as isize));
    for distance in (0..usize::BITS).map(|bit| 1 << bit).take_while(|&it| it < len) {
        let later = join(x.slice(axis, ..len - distance), x.slice(axis, distance..));
        x = concat(x.graph(), &[x.slice(axis, ..distance), later], at);
    }
    x
}

fn cumulate<'g>(
    c: &Call<'_, 'g>,
    neutral: i32,
    rule: fn(Tensor<'g>, usize) -> Tensor<'g>,
) -> Outputs<'g> {
    let at = axis(c.scalar(1)?, c.shape(0)?.len())?;
    let is_reversed = c.flag("reverse")?;
    let turned = |x: Tensor<'g>| if is_reversed { x.flip([at as isize]) } else { x };
    let mut x = turned(summable(c)?);
    if c.flag("exclusive")? && c.shape(0)?[at] > 0 {
        x = pad_axis(x, at, [1, -1], c.g.constant(&[neutral], []))?;
    }
    c.number(turned(rule(x, at)))
}

fn position<'g>(c: &Call<'_, 'g>, rule: fn(Tensor<'g>, isize) -> Tensor<'g>) -> Outputs<'g> {
    let (x, at) = (c.input(0)?, c.axis()? as isize);
    let found = match c.flag("select_last_index")? {
        true => -rule(x.flip([at]), at) + (x.extent(at) as i32 - 1),
        false => rule(x, at),
    };
    typed(if c.flag("keepdims")? { found } else { found.squeeze(at) }, Type::I64)
}

fn top_k<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (x, at) = (c.input(0)?, c.axis()? as isize);
    let (count, len) = (if c.has(1) { c.scalar(1)? } else { c.int("k")? }, x.extent(at));
    ensure!((0..=len as i64).contains(&count), "k is {count}, for an axis of {len}");
    let (count, is_largest) = (count as usize, c.flag("largest")?);
    let (values, ids) = if count == 0 {
        (x.slice(at, ..0), x.slice(at, ..0).cast(DType::I32))
    } else if is_largest && x.dtype().is_float() {
        x.top_k_along(at, count)
    } else {
        let (values, ids) = if is_largest { x.sort_descending(at) } else { x.sort(at) };
        (values.slice(at, ..count), ids.slice(at, ..count))
    };
    Ok(vec![c.like(values)?, Value::traced(ids, Type::I64)])
}
