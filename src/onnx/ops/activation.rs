//! Activation functions.

use super::arithmetic::of;
use super::reduce::log_softmax;
use super::{Op, op};
use crate::onnx::array::Type;
use crate::onnx::call::{Call, Outputs, axis, typed};
use crate::onnx::refuse;
use crate::{Result, Tensor};

pub(super) const OPS: &[Op] = &[
    op("Relu", 1, "", |c| c.one(c.input(0)?.maximum(0))),
    op("Sigmoid", 1, "", |c| of(c, Tensor::sigmoid)),
    op("Tanh", 1, "", |c| of(c, Tensor::tanh)),
    op("Softplus", 1, "", |c| of(c, Tensor::softplus)),
    op("Softsign", 1, "", |c| of(c, |x| x / (1.0 + x.abs()))),
    op("Mish", 1, "", |c| of(c, |x| x * x.softplus().tanh())),
    op("HardSwish", 1, "", |c| of(c, Tensor::hardswish)),
    op("HardSigmoid", 1, "alpha=0.2 beta=0.5", |c| {
        c.one((c.floats(0)? * c.float("alpha")? + c.float("beta")?).clamp(0.0, 1.0))
    }),
    op("LeakyRelu", 1, "alpha=0.01", |c| c.one(c.floats(0)?.leaky_relu(c.float("alpha")?))),
    op("PRelu", 2, "", |c| {
        let x = c.wide(0)?;
        c.one(x.lt(0).select(x * c.input(1)?, x))
    }),
    op("ThresholdedRelu", 1, "alpha=1.0", |c| {
        let x = c.floats(0)?;
        c.one(x.gt(c.float("alpha")?).select(x, 0.0))
    }),
    op("Elu", 1, "alpha=1.0", |c| c.one(c.floats(0)?.elu(c.float("alpha")?))),
    op("Selu", 1, "alpha=1.6732632 gamma=1.050701", |c| {
        c.one(c.floats(0)?.elu(c.float("alpha")?) * c.float("gamma")?)
    }),
    op("Celu", 1, "alpha=1.0", |c| {
        let (x, alpha) = (c.floats(0)?, c.float("alpha")?);
        c.one(x.relu() + ((x / alpha).expm1() * alpha).minimum(0.0))
    }),
    op("Shrink", 1, "bias=0.0 lambd=0.5", |c| {
        let (x, bias, lambda) = (c.floats(0)?, c.float("bias")?, c.float("lambd")?);
        c.one(x.lt(-lambda).select(x + bias, x.gt(lambda).select(x - bias, 0.0)))
    }),
    op("Gelu", 1, "approximate=none", |c| c.one(gelu(c)?)),
    op("GeGLU", 2, "approximate=none", |c| c.one(gelu(c)? * c.floats(1)?)),
    op("Swish", 1, "alpha=1.0", |c| c.one(swish(c)?)),
    op("SwiGLU", 2, "alpha=1.0", |c| c.one(swish(c)? * c.floats(1)?)),
    op("Softmax", 1, "axis:int", |c| along_rows(c, |x| x.softmax())),
    op("LogSoftmax", 1, "axis:int", |c| along_rows(c, |x| log_softmax(x, -1))),
    op("Hardmax", 1, "axis:int", |c| {
        along_rows(c, |x| x.argmax().equals(c.g.arange(x.extent(-1))))
    }),
    op("Dropout", 3, "ratio=0.5 seed:int", dropout).on_host(&[1, 2]).refuses("training mode"),
];

fn gelu<'g>(c: &Call<'_, 'g>) -> Result<Tensor<'g>> {
    match c.text("approximate")? {
        "none" => Ok(c.floats(0)?.gelu_erf()),
        "tanh" => Ok(c.floats(0)?.gelu()),
        other => refuse!("the approximation {other:?}"),
    }
}

pub(super) fn swish<'g>(c: &Call<'_, 'g>) -> Result<Tensor<'g>> {
    let (x, alpha) = (c.floats(0)?, c.float("alpha")?);
    Ok(if alpha == 1.0 { x.silu() } else { x * (x * alpha).sigmoid() })
}

/// Before opset 13, a row is all the axes from `axis` on.
fn along_rows<'g>(c: &Call<'_, 'g>, function: impl Fn(Tensor<'g>) -> Tensor<'g>) -> Outputs<'g> {
    let (x, shape, is_old) = (c.floats(0)?, c.shape(0)?, c.opset < 13);
    let at = axis(c.int("axis").unwrap_or(if is_old { 1 } else { -1 }), shape.len())? as isize;
    c.one(match is_old {
        _ if shape.contains(&0) => x,
        true => function(x.flatten(at, -1)).reshape(shape),
        false => function(x.transpose(at, -1)).transpose(at, -1),
    })
}

fn dropout<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let ratio = if c.has(1) { c.value(1)?.scalar() } else { None };
    if c.has(2) && c.scalar(2)? != 0 && ratio != Some(0.0) {
        refuse!("training mode");
    }
    let kept = typed(c.g.full(c.shape(0)?, 1.0), Type::Bool)?;
    Ok([c.value(0)?.clone()].into_iter().chain(kept.into_iter().filter(|_| c.wants(1))).collect())
}
