//! Pooling.

use super::conv::{Sweep, spatial};
use super::index::{positions, scatter};
use super::shape::pad_with;
use super::{Op, op};
use crate::onnx::array::{Array, Type};
use crate::onnx::call::{Call, Outputs, to_shape};
use crate::onnx::value::{Value, held_as};
use crate::onnx::{ensure, refuse};
use crate::{DType, Pool, Result, Shape, Tensor};

pub(super) const OPS: &[Op] = &[
    op(
        "MaxPool",
        1,
        "auto_pad=NOTSET ceil_mode=0 dilations:ints kernel_shape:ints pads:ints strides:ints \
         storage_order=0",
        max_pool,
    ),
    op(
        "AveragePool",
        1,
        "auto_pad=NOTSET ceil_mode=0 dilations:ints kernel_shape:ints pads:ints strides:ints \
         count_include_pad=0",
        average_pool,
    )
    .refuses("`dilations` with `ceil_mode` and `count_include_pad`, on which runtimes disagree"),
    op(
        "LpPool",
        1,
        "auto_pad=NOTSET ceil_mode=0 dilations:ints kernel_shape:ints pads:ints strides:ints p=2",
        |c| {
            let p = c.count("p")? as f32;
            c.one(Windows::new(c)?.reduce(c.floats(0)?.abs().pow(p), 0.0, Tensor::sum).pow(1.0 / p))
        },
    ),
    op("GlobalAveragePool", 1, "", |c| global(c, |x| x.mean(-1))),
    op("GlobalMaxPool", 1, "", |c| global(c, |x| x.max(-1))),
    op("GlobalLpPool", 1, "p=2", |c| {
        let p = c.count("p")? as f32;
        global(c, |x| x.abs().pow(p).sum(-1).pow(1.0 / p))
    }),
    op("MaxUnpool", 3, "kernel_shape:ints pads:ints strides:ints", max_unpool).on_host(&[2]),
];

/// Each spatial axis's sweep, and its number of windows.
struct Windows(Vec<(Sweep, usize)>);

impl Windows {
    fn new(c: &Call<'_, '_>) -> Result<Self> {
        let sweeps = Sweep::all(c, spatial(c, 0)?, &to_shape(c.int_list("kernel_shape")?)?)?;
        let rounds_up = c.flag("ceil_mode")? && matches!(c.text("auto_pad")?, "NOTSET" | "");
        let counted = sweeps.into_iter().map(|sweep| Ok((sweep, sweep.outputs(rounds_up)?)));
        Ok(Self(counted.collect::<Result<_>>()?))
    }

    /// The same windows as `Tensor`'s own pooling takes them, if it can.
    fn plain(&self) -> Option<Pool> {
        let is_plain = |&(it, count): &(Sweep, usize)| {
            let is_even = it.before == it.after && it.before < it.taps;
            it.dilation == 1 && is_even && it.outputs(false).ok() == Some(count)
        };
        let each =
            |field: fn(&Sweep) -> usize| Vec::from_iter(self.0.iter().map(|it| field(&it.0)));
        let pool = Pool::new(each(|it| it.taps)).stride(each(|it| it.stride));
        (self.0.len() <= 3 && self.0.iter().all(is_plain))
            .then(|| pool.padding(each(|it| it.before)))
    }

    /// The windows along spatial axis `at`, with their taps on a new last axis.
    fn along<'g>(&self, x: Tensor<'g>, at: usize, filler: f32) -> Tensor<'g> {
        let ((sweep, count), axis) = (self.0[at], 2 + at as isize);
        let reach = (count - 1) * sweep.stride + sweep.span();
        let after = reach.saturating_sub(sweep.before + sweep.len);
        let padded =
            pad_with(x.transpose(axis, -1), &[[sweep.before, after]], filler).transpose(axis, -1);
        padded.slice(axis, ..reach).windows(axis, sweep.taps, sweep.stride, sweep.dilation)
    }

    /// Reduces along one axis after another.
    fn reduce<'g>(
        &self,
        x: Tensor<'g>,
        filler: f32,
        rule: fn(Tensor<'g>, isize) -> Tensor<'g>,
    ) -> Tensor<'g> {
        (0..self.0.len()).fold(x, |x, at| rule(self.along(x, at, filler), -1).squeeze(-1))
    }
}

fn global<'g>(c: &Call<'_, 'g>, rule: impl Fn(Tensor<'g>) -> Tensor<'g>) -> Outputs<'g> {
    let shape = c.shape(0)?.iter().enumerate().map(|(at, &extent)| if at < 2 { extent } else { 1 });
    c.one(rule(c.floats(0)?.flatten(2, -1)).reshape(Shape::from_iter(shape)))
}

fn max_pool<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (windows, shape) = (Windows::new(c)?, c.shape(0)?);
    let mut x = c.input(0)?;
    if !c.kind(0)?.is_float() {
        ensure!(c.kind(0)?.small_range().is_some(), "its input is {:?}", c.kind(0)?);
        x = x.cast(DType::F32);
    }
    if !c.wants(1) {
        let general = || windows.reduce(x, f32::NEG_INFINITY, Tensor::max);
        return c.one(windows.plain().map_or_else(general, |pool| x.max_pool(&pool).0));
    }

    // Each element's position in the whole input goes along with its value.
    let mut ids = c.g.arange(shape.iter().product());
    ids = match c.flag("storage_order")? {
        false => ids.reshape(shape),
        true => {
            let order = Vec::from_iter((0..2).chain((2..shape.len()).rev()));
            ids.reshape(Shape::from_iter(order.iter().map(|&at| shape[at]))).permute(order)
        }
    };
    for at in (0..windows.0.len()).rev() {
        let (values, best) = windows.along(x, at, f32::NEG_INFINITY).top_k(1);
        (x, ids) =
            (values.squeeze(-1), windows.along(ids, at, 0.0).take_along_rows(best).squeeze(-1));
    }
    Ok(vec![c.like(x)?, Value::traced(ids, Type::I64)])
}

fn average_pool<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (windows, x, counts_padding) =
        (Windows::new(c)?, c.floats(0)?, c.flag("count_include_pad")?);
    if let Some(pool) = windows.plain() {
        return c.one(x.avg_pool(&pool.counts_padding(counts_padding)));
    }
    if counts_padding && c.flag("ceil_mode")? && windows.0.iter().any(|(it, _)| it.dilation > 1) {
        refuse!("dilations with ceil_mode and count_include_pad");
    }
    let mut y = windows.reduce(x, 0.0, Tensor::sum);
    c.g.check()?;
    for (at, &(it, count)) in windows.0.iter().enumerate() {
        let (first, end) = match counts_padding {
            true => (0, it.before + it.len + it.after),
            false => (it.before, it.before + it.len),
        };
        let taps_before = |start: usize, place: usize| {
            place.saturating_sub(start).div_ceil(it.dilation).min(it.taps)
        };
        let counted = |window: usize| {
            taps_before(window * it.stride, end) - taps_before(window * it.stride, first)
        };
        let shape = [&[count], &vec![1; windows.0.len() - at - 1][..]].concat();
        let divisors =
            Value::known(Array::list((0..count).map(counted)).cast(Type::F32).reshaped(shape));
        y = y / held_as(c.builder.tensor(&divisors)?, DType::F32);
    }
    c.one(y)
}

fn max_unpool<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (shape, taps) = (c.shape(0)?, to_shape(c.int_list("kernel_shape")?)?);
    let grown = Sweep::all(c, spatial(c, 0)?, &taps)?.into_iter().map(|it| {
        (it.len.saturating_sub(1) * it.stride + it.taps).saturating_sub(it.before + it.after) as i64
    });
    let least = Vec::from_iter(shape[..2].iter().map(|&it| it as i64).chain(grown));
    let whole = to_shape(&if c.has(2) { c.array(2)?.ints() } else { least })?;
    let (len, count) = (whole.elements(), c.value(0)?.shape.elements());
    let (ids, values) = (positions(c, 1, len)?.reshape([count]), c.floats(0)?.reshape([count, 1]));
    c.one(scatter("none", c.g.full([len, 1], 0.0), ids, values, c)?.reshape(whole))
}
