//! Fourier transforms and windows.

use std::f64::consts::TAU;

use super::shape::pad_axis;
use super::{Op, op};
use crate::Tensor;
use crate::onnx::array::{Array, Type};
use crate::onnx::call::{Call, Outputs, axis, known};
use crate::onnx::{ensure, refuse};

/// Of a window or a transform.
const MAX_LEN: i64 = 1 << 22;

const WINDOW: &str = "output_datatype=1 periodic=1";

pub(super) const OPS: &[Op] = &[
    op("HannWindow", 1, WINDOW, |c| window(c, [0.5, 0.5, 0.0])).on_host(&[0]),
    op("BlackmanWindow", 1, WINDOW, |c| window(c, [0.42, 0.5, 0.08])).on_host(&[0]),
    op("HammingWindow", 1, "output_datatype=1 periodic=1 alpha=0.54 beta=0.46", |c| {
        match c.opset {
            ..29 => window(c, [25.0 / 46.0, 21.0 / 46.0, 0.0]),
            _ => window(c, [c.float("alpha")?.into(), c.float("beta")?.into(), 0.0]),
        }
    })
    .on_host(&[0]),
    op("DFT", 3, "axis=1 inverse=0 onesided=0", dft).on_host(&[1, 2]),
    op("STFT", 4, "onesided=1", stft).on_host(&[1, 3]),
];

fn length(len: i64) -> crate::Result<usize> {
    ensure!((1..=MAX_LEN).contains(&len), "a length of {len} is not from 1 to {MAX_LEN}");
    Ok(len as usize)
}

/// `a - b cos(x) + c cos(2x)`
fn window<'g>(call: &Call<'_, 'g>, [a, b, c]: [f64; 3]) -> Outputs<'g> {
    let len = length(call.scalar(0)?)?;
    let step = TAU / (len - usize::from(!call.flag("periodic")?)) as f64;
    let values = (0..len).map(|i| i as f64 * step).map(|x| a - b * x.cos() + c * (2.0 * x).cos());
    let kind = Type::numbered(call.int("output_datatype")?)?;
    known(Array::from_floats(kind, [len], &Vec::from_iter(values)))
}

/// Of rows `(..., n, 1 or 2)`, which are real or complex.
fn transform(x: Tensor<'_>, is_onesided: bool, is_inverse: bool) -> crate::Result<Tensor<'_>> {
    let complex = || {
        pad_axis(
            x,
            x.shape().len().saturating_sub(1),
            [0, 2 - x.extent(-1) as i64],
            x.graph().full([], 0.0),
        )
    };
    Ok(match x.extent(-1) {
        1 if is_onesided => x.squeeze(-1).rfft(),
        1 | 2 if is_inverse => complex()?.ifft(),
        1 | 2 if !is_onesided => complex()?.fft(),
        parts => refuse!("this transform of numbers with {parts} parts"),
    })
}

fn dft<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (shape, is_inverse, is_onesided) = (c.shape(0)?, c.flag("inverse")?, c.flag("onesided")?);
    let given = if c.has(2) {
        c.scalar(2)?
    } else if c.opset < 20 {
        c.int("axis")?
    } else {
        -2
    };
    let at = axis(given, shape.len())?;
    ensure!(at + 1 < shape.len(), "its axis is that of the real and imaginary parts");
    let (own, has_half) = (shape[at] as i64, is_inverse && is_onesided);
    let len = length(if c.has(1) {
        c.scalar(1)?
    } else if has_half {
        2 * (own - 1)
    } else {
        own
    })?;
    let needed = if has_half { len / 2 + 1 } else { len };
    let x = pad_axis(c.floats(0)?, at, [0, needed as i64 - own], c.g.full([], 0.0))?
        .transpose(at as isize, -2);
    let y =
        if has_half { x.irfft(len).unsqueeze(-1) } else { transform(x, is_onesided, is_inverse)? };
    c.one(y.transpose(at as isize, -2))
}

fn stft<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    // Exporters leave out the last axis of a real signal.
    let x = if c.shape(0)?.len() == 2 { c.floats(0)?.unsqueeze(-1) } else { c.floats(0)? };
    let len = if c.has(3) {
        c.scalar(3)?
    } else if c.has(2) {
        c.dims::<1>(2)?[0] as i64
    } else {
        x.extent(1) as i64
    };
    let frames = x.windows(1, length(len)?, length(c.scalar(1)?)?, 1);
    let frames = c.optional(2)?.map_or(frames, |window| frames * window);
    c.one(transform(frames.transpose(-1, -2), c.flag("onesided")?, false)?)
}
