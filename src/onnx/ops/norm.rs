//! Normalization.

use super::reduce::joined;
use super::shape::pad_with;
use super::{Op, op};
use crate::onnx::array::Type;
use crate::onnx::call::{Call, Outputs, axes};
use crate::onnx::value::Value;
use crate::onnx::{ensure, refuse};
use crate::{Result, Tensor};

const ROWS: &str = "axis=-1 epsilon=1e-5 stash_type=1";

pub(super) const OPS: &[Op] = &[
    op("LayerNormalization", 3, ROWS, layer_norm),
    op("RMSNormalization", 2, ROWS, rms_norm),
    op("SimplifiedLayerNormalization", 2, ROWS, rms_norm),
    op("BatchNormalization", 5, "epsilon=1e-5 momentum=0.9 training_mode=0 spatial=1", batch_norm),
    op("InstanceNormalization", 3, "epsilon=1e-5", |c| group_norm(c, channels(c)?, true)),
    op("GroupNormalization", 3, "epsilon=1e-5 num_groups:int stash_type=1", |c| {
        group_norm(c, c.count("num_groups")?, c.opset >= 21)
    }),
    op("LpNormalization", 1, "axis=-1 p=2", |c| {
        let (x, at) = (c.floats(0)?, c.axis()? as isize);
        let size = match c.int("p")? {
            1 => x.abs().sum(at),
            2 => (x * x).sum(at).sqrt(),
            p => refuse!("p = {p}"),
        };
        c.one(size.equals(0.0).select(0.0, x / size))
    }),
    op("MeanVarianceNormalization", 1, "axes:ints epsilon=1e-9", |c| {
        let (x, shape, list) =
            (c.floats(0)?, c.shape(0)?, c.int_list("axes").unwrap_or(&[0, 2, 3]));
        let axes =
            if list.is_empty() { (0..shape.len()).collect() } else { axes(list, shape.len())? };
        let centered = x - mean_over(x, shape, &axes);
        c.one(
            centered
                / (mean_over(centered * centered, shape, &axes).sqrt() + c.float("epsilon")?),
        )
    }),
    op("LRN", 1, "size:int alpha=0.0001 beta=0.75 bias=1.0", |c| {
        let (x, size) = (c.floats(0)?.transpose(1, -1), c.count("size")?);
        let squares = pad_with(x * x, &[[(size - 1) / 2, size / 2]], 0.0).windows(-1, size, 1, 1);
        let spread = squares.mean(-1).squeeze(-1) * c.float("alpha")? + c.float("bias")?;
        c.one((x / spread.pow(c.float("beta")?)).transpose(1, -1))
    }),
];

fn channels(c: &Call<'_, '_>) -> Result<usize> {
    let shape = c.shape(0)?;
    ensure!(shape.len() >= 2, "its input has no axis of channels");
    Ok(shape[1])
}

/// A vector, shaped to run along axis 1 of a tensor of this rank.
pub(super) fn along_channels(x: Tensor<'_>, rank: usize) -> Tensor<'_> {
    x.reshape([&[x.shape().elements()], &vec![1; rank.saturating_sub(2)][..]].concat())
}

/// The axes stay, with extent 1.
fn mean_over<'g>(x: Tensor<'g>, shape: &[usize], axes: &[usize]) -> Tensor<'g> {
    let (rows, at) = joined(x, shape, axes);
    let extent = |at| if axes.contains(&at) { 1 } else { shape[at] };
    rows.mean(at).reshape(Vec::from_iter((0..shape.len()).map(extent)))
}

fn layer_norm<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (x, shape, first, eps) = (c.floats(0)?, c.shape(0)?, c.axis()?, c.float("epsilon")?);
    let y = x.flatten(first as isize, -1).layer_norm(eps).reshape(shape) * c.input(1)?;
    let mut outputs = c.one(c.optional(2)?.map_or(y, |bias| y + bias))?;
    if c.wants(1) || c.wants(2) {
        let axes = Vec::from_iter(first..shape.len());
        let mean = mean_over(x, shape, &axes);
        let variance = mean_over((x - mean) * (x - mean), shape, &axes);
        let kind = Type::numbered(c.int("stash_type")?)?;
        outputs.extend([mean, (variance + eps).rsqrt()].map(|it| Value::traced(it, kind)));
    }
    Ok(outputs)
}

fn rms_norm<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let rows = c.floats(0)?.flatten(c.axis()? as isize, -1);
    let y = rows.rms_norm(c.float("epsilon")?).reshape(c.shape(0)?) * c.input(1)?;
    Ok(vec![Value::traced(y, c.kind(1)?)])
}

fn batch_norm<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    if !c.flag("spatial")? {
        refuse!("spatial = 0");
    }
    let (x, shape, eps) = (c.floats(0)?, c.shape(0)?, c.float("epsilon")?);
    let [gain, bias, mean, variance] = [c.floats(1)?, c.floats(2)?, c.floats(3)?, c.floats(4)?];
    if !c.flag("training_mode")? {
        return c.one(x.batch_norm(mean, variance, gain, bias, eps));
    }
    let others = Vec::from_iter((0..shape.len()).filter(|&at| at != 1));
    let own_mean = mean_over(x, shape, &others);
    let own_variance = mean_over((x - own_mean) * (x - own_mean), shape, &others);
    let [own_mean, own_variance] = [own_mean, own_variance].map(|it| it.flatten(0, -1));
    let (momentum, kind) = (c.float("momentum")?, c.kind(3)?);
    let moved = |old: Tensor<'g>, own: Tensor<'g>| {
        Value::traced(old * momentum + own * (1.0 - momentum), kind)
    };
    let y = c.like(x.batch_norm(own_mean, own_variance, gain, bias, eps))?;
    Ok(vec![y, moved(mean, own_mean), moved(variance, own_variance)])
}

/// The gain and the bias have an entry for each channel, or else for each group.
fn group_norm<'g>(c: &Call<'_, 'g>, groups: usize, by_channel: bool) -> Outputs<'g> {
    let (shape, channels) = (c.shape(0)?, channels(c)?);
    ensure!(
        groups > 0 && channels.is_multiple_of(groups),
        "{channels} channels make no {groups} groups"
    );
    let rows =
        c.floats(0)?.reshape([shape[0], groups, shape[1..].iter().product::<usize>() / groups]);
    let y = rows.layer_norm(c.float("epsilon")?);
    let (y, rank) = if by_channel { (y.reshape(shape), shape.len()) } else { (y, 3) };
    c.one(
        (y * along_channels(c.input(1)?, rank) + along_channels(c.input(2)?, rank)).reshape(shape),
    )
}
