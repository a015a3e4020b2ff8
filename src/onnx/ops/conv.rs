//! Convolutions, and the sliding windows that they share with pooling.

use super::norm::along_channels;
use super::shape::pad_axis;
use super::{Op, op};
use crate::onnx::call::{Call, Outputs, concat, to_shape};
use crate::onnx::{ensure, refuse};
use crate::{Conv, DType, Result, Tensor};

pub(super) const CONV: &str =
    "auto_pad=NOTSET dilations:ints group=1 kernel_shape:ints pads:ints strides:ints";

pub(super) const OPS: &[Op] = &[
    op("Conv", 3, CONV, |c| c.one(biased_conv(c)?)),
    op(
        "ConvTranspose",
        3,
        "auto_pad=NOTSET dilations:ints group=1 kernel_shape:ints pads:ints strides:ints \
         output_padding:ints output_shape:ints",
        conv_transpose,
    ),
    op(
        "DeformConv",
        5,
        "dilations:ints group=1 kernel_shape:ints offset_group=1 pads:ints strides:ints",
        |c| {
            let y =
                c.floats(0)?.deform_conv(c.input(1)?, c.input(2)?, c.optional(4)?, &options(c, 1)?);
            c.one(with_bias(c, y, 3)?)
        },
    )
    .refuses("other than two spatial axes"),
    op("CausalConvWithState", 4, "activation=none dilation=1", causal_conv),
    op("Col2Im", 3, "dilations:ints pads:ints strides:ints", columns_to_image).on_host(&[1, 2]),
];

/// The windows along one spatial axis.
#[derive(Clone, Copy)]
pub(super) struct Sweep {
    pub len: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub before: usize,
    pub after: usize,
}

impl Sweep {
    /// From a node's attributes, for an input with these spatial extents.
    pub fn all(c: &Call<'_, '_>, extents: &[usize], taps: &[usize]) -> Result<Vec<Self>> {
        let rank = extents.len();
        let are_taps = taps.iter().all(|taps| (1..1 << 20).contains(taps));
        ensure!(
            rank > 0 && taps.len() == rank && are_taps,
            "a kernel of {taps:?} does not suit {extents:?}"
        );
        let (strides, dilations) = (c.counts("strides", rank, 1)?, c.counts("dilations", rank, 1)?);
        let pads = c.counts("pads", 2 * rank, 0)?;
        let sweep = |at: usize| {
            let (len, taps, stride, dilation) = (extents[at], taps[at], strides[at], dilations[at]);
            let plain = Self { len, taps, stride, dilation, before: 0, after: 0 };
            let reach = len.div_ceil(stride).saturating_sub(1) * stride + plain.span();
            let (total, half) = (reach.saturating_sub(len), reach.saturating_sub(len) / 2);
            let (before, after) = match c.text("auto_pad").unwrap_or_default() {
                "NOTSET" | "" => (pads[at], pads[rank + at]),
                "VALID" => (0, 0),
                "SAME_UPPER" => (half, total - half),
                "SAME_LOWER" => (total - half, half),
                other => refuse!("auto_pad = {other:?}"),
            };
            Ok(Self { before, after, ..plain })
        };
        (0..rank).map(sweep).collect()
    }

    pub fn span(self) -> usize {
        (self.taps - 1) * self.dilation + 1
    }

    /// With `rounds_up`, a last window may reach past the padding, if it starts before that.
    pub fn outputs(self, rounds_up: bool) -> Result<usize> {
        let padded = self.before + self.len + self.after;
        let room = padded + if rounds_up { self.stride - 1 } else { 0 };
        ensure!(room >= self.span(), "a window of {} does not fit {padded} elements", self.span());
        let last = (room - self.span()) / self.stride;
        Ok(if rounds_up && last > 0 && last * self.stride >= self.before + self.len {
            last
        } else {
            last + 1
        })
    }
}

/// The extents after the batch and the channels.
pub(super) fn spatial<'a>(c: &Call<'a, '_>, input: usize) -> Result<&'a [usize]> {
    Ok(c.shape(input)?.get(2..).unwrap_or_default())
}

/// For the first input and these filters.
pub(super) fn options(c: &Call<'_, '_>, filters: usize) -> Result<Conv> {
    let sweeps = Sweep::all(c, spatial(c, 0)?, spatial(c, filters)?)?;
    let each = |field: fn(&Sweep) -> usize| Vec::from_iter(sweeps.iter().map(field));
    let conv = Conv::new().stride(each(|it| it.stride)).dilation(each(|it| it.dilation));
    Ok(conv
        .padding(each(|it| it.before))
        .padding_after(each(|it| it.after))
        .groups(c.count("group")?))
}

pub(super) fn with_bias<'g>(c: &Call<'_, 'g>, y: Tensor<'g>, input: usize) -> Result<Tensor<'g>> {
    let rank = c.shape(0)?.len();
    Ok(c.optional(input)?.map_or(y, |bias| y + along_channels(bias, rank)))
}

pub(super) fn biased_conv<'g>(c: &Call<'_, 'g>) -> Result<Tensor<'g>> {
    c.require_floats(0)?;
    with_bias(c, c.input(0)?.conv(c.input(1)?, &options(c, 1)?), 2)
}

fn conv_transpose<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (sweeps, mode) = (Sweep::all(c, spatial(c, 0)?, spatial(c, 1)?)?, c.text("auto_pad")?);
    let extra = c.counts("output_padding", sweeps.len(), 0)?;
    let wanted = c.int_list("output_shape").ok().map(to_shape).transpose()?;
    ensure!(
        wanted.as_ref().is_none_or(|it| it.len() >= sweeps.len()),
        "its output_shape is too short"
    );

    let each = |field: fn(&Sweep) -> usize| Vec::from_iter(sweeps.iter().map(field));
    let conv = Conv::new().stride(each(|it| it.stride)).dilation(each(|it| it.dilation));
    c.require_floats(0)?;
    let mut y = c.input(0)?.conv_transpose(c.input(1)?, &conv.groups(c.count("group")?));
    for (at, sweep) in sweeps.iter().enumerate() {
        let whole = y.extent(2 + at as isize) + extra[at];
        let same = mode.starts_with("SAME").then_some(sweep.len * sweep.stride);
        let len = wanted.as_ref().map(|it| it[it.len() - sweeps.len() + at]).or(same);
        let (before, after) = match len.map(|len| whole as i64 - len as i64) {
            None => (sweep.before as i64, sweep.after as i64),
            Some(total) if total < 0 => (0, total),
            Some(total) if mode == "SAME_UPPER" => (total / 2, total - total / 2),
            Some(total) => (total - total / 2, total / 2),
        };
        y = pad_axis(y, 2 + at, [-before, extra[at] as i64 - after], c.g.full([], 0.0))?;
    }
    c.one(with_bias(c, y, 2)?)
}

fn causal_conv<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let ([batch, channels, len], [_, _, taps]) = (c.dims(0)?, c.dims(1)?);
    let dilation = c.count("dilation")?;
    let past = c
        .optional(3)?
        .unwrap_or_else(|| c.g.full([batch, channels, taps.saturating_sub(1) * dilation], 0.0));
    let all = concat(c.g, &[past, c.floats(0)?], 2);
    let conv = Conv::new().dilation([dilation]).groups(channels);
    let y = if len == 0 { c.floats(0)? } else { with_bias(c, all.conv(c.input(1)?, &conv), 2)? };
    let y = match c.text("activation")? {
        "none" => y,
        "silu" | "swish" => y.silu(),
        other => refuse!("the activation {other:?}"),
    };
    Ok(vec![c.like(y)?, c.like(all.slice(2, len..))?])
}

fn columns_to_image<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (image, block) = (to_shape(&c.array(1)?.ints())?, to_shape(&c.array(2)?.ints())?);
    let ([batch, rows, windows], sweeps) = (c.dims(0)?, Sweep::all(c, &image, &block)?);
    ensure!(image.elements() < 1 << 31, "its image is too large");
    // The pixel of each tap and window, or -1 in the padding.
    let mut pixels = c.g.constant(&[0], [1, 1]);
    for sweep in sweeps {
        let (taps, count) =
            (c.g.arange(sweep.taps).reshape([sweep.taps, 1, 1]), sweep.outputs(false)?);
        let places = taps * sweep.dilation as i32 + c.g.arange(count) * sweep.stride as i32
            - sweep.before as i32;
        let outer = pixels.unsqueeze(1).unsqueeze(-1);
        let is_inside = outer.ge(0) & places.ge(0) & places.lt(sweep.len as i32);
        pixels =
            is_inside.select(outer * sweep.len as i32 + places, -1).flatten(2, 3).flatten(0, 1);
    }
    let channels = rows / block.elements();
    let columns =
        c.floats(0)?.reshape([batch * channels, block.elements(), windows]).permute([1, 2, 0]);
    let sums = columns.index_add(pixels.cast(DType::I32), image.elements()).transpose(0, 1);
    c.one(sums.reshape([&[batch, channels], &image[..]].concat()))
}
