//! Linear quantization, and products of integers.
//!
//! Integers of 8 bits are exact in floats, and so are sums of their products below 2²⁴. So an
//! integer product is a product of floats, cut into parts that cannot pass that bound.

use super::conv::{CONV, options, with_bias};
use super::matmul::times_rows;
use super::norm::along_channels;
use super::{Op, op};
use crate::onnx::array::{Array, Type};
use crate::onnx::call::{Call, Outputs, axis, known, to_shape, typed};
use crate::onnx::value::{Value, held_as};
use crate::onnx::{ensure, refuse};
use crate::{DType, Result, Tensor};

/// The most that the magnitudes of one part of a row may add up to, if inputs reach 255.
const MAX_EXACT_WEIGHT: usize = (1 << 24) / 255;

pub(super) const OPS: &[Op] = &[
    op("QuantizeLinear", 3, "axis=1 block_size=0 output_dtype=0 precision=0 saturate=1", |c| {
        let kind = if c.has(2) { c.kind(2)? } else { output_kind(c, Type::U8)? };
        let zero = c.has(2).then(|| parameter(c, 2)).transpose()?;
        typed(
            quantized(
                c.builder.exact_quotient(c.input(0)?.cast(DType::F32), parameter(c, 1)?),
                zero,
                kind,
            )?,
            kind,
        )
    }),
    op("DequantizeLinear", 3, "axis=1 block_size=0 output_dtype=0", |c| {
        let x = if c.has(2) { c.input(0)? - parameter(c, 2)? } else { c.input(0)? };
        typed(x.cast(DType::F32) * parameter(c, 1)?, output_kind(c, c.kind(1)?)?)
    }),
    op("DequantizePacked", 1, "format:text output_dtype=1 shape:ints", unpack).on_host(&[0]),
    op("DynamicQuantizeLinear", 1, "", |c| {
        let [y, scale, zero] = dynamically_quantized(c)?;
        Ok(vec![Value::traced(y, Type::U8), c.like(scale)?, Value::traced(zero, Type::U8)])
    }),
    op("MatMulInteger", 4, "", |c| {
        typed(integer_product(c, centered_rows(c, 0, 2)?, [1, 3])?, Type::I32)
    }),
    op("QLinearMatMul", 8, "", |c| {
        let sums = integer_product(c, centered_rows(c, 0, 2)?, [3, 5])?.cast(DType::F32);
        let scale = by_rows(c.floats(1)?) * c.floats(4)? / by_rows(c.floats(6)?);
        typed(quantized(sums * scale, Some(by_rows(c.input(7)?)), c.kind(7)?)?, c.kind(7)?)
    }),
    op("ConvInteger", 4, CONV, |c| typed(integer_conv(c, 2, [1, 3])?, Type::I32)),
    op("QLinearConv", 9, CONV, |c| {
        let sums = with_bias(c, integer_conv(c, 2, [3, 5])?, 8)?.cast(DType::F32);
        let scale = c.floats(1)? * along_channels(c.floats(4)?, c.shape(0)?.len()) / c.floats(6)?;
        typed(quantized(sums * scale, Some(c.input(7)?), c.kind(7)?)?, c.kind(7)?)
    }),
];

fn output_kind(c: &Call<'_, '_>, default: Type) -> Result<Type> {
    match c.int("output_dtype")? {
        0 => Ok(default),
        number => Type::numbered(number),
    }
}

/// A scale or a zero point, for the whole first input, for each place on an axis, or for each block.
fn parameter<'g>(c: &Call<'_, 'g>, input: usize) -> Result<Tensor<'g>> {
    let x = c.input(input)?;
    let x = if x.dtype().is_float() { held_as(x, DType::F32) } else { x };
    if c.value(input)?.shape.elements() == 1 {
        return Ok(x.reshape([]));
    }
    let shape = c.shape(0)?;
    let at = axis(c.int("axis")?, shape.len())?;
    Ok(match c.int("block_size")? {
        0 => x.reshape([&[shape[at]], &vec![1; shape.len() - at - 1][..]].concat()),
        _ => x.take(at as isize, c.g.arange(shape[at]).floor_div(c.count("block_size")? as i32)),
    })
}

/// Rounds values that are already divided by their scale.
fn quantized<'g>(x: Tensor<'g>, zero: Option<Tensor<'g>>, kind: Type) -> Result<Tensor<'g>> {
    let Some(range) = kind.small_range() else { refuse!("quantizing to {kind:?}") };
    Ok(zero
        .map_or(x.round_even(), |zero| x.round_even() + zero)
        .clamp(*range.start(), *range.end()))
}

/// The first input as `U8` values, with their scale and their zero point.
pub(super) fn dynamically_quantized<'g>(c: &Call<'_, 'g>) -> Result<[Tensor<'g>; 3]> {
    let (x, divide) = (c.floats(0)?, |x, y| c.builder.exact_quotient(x, y));
    // Rows first, which keeps a device's cores busy.
    let rows = if x.shape().is_empty() { x.unsqueeze(0) } else { x };
    let [low, high] =
        [-rows, rows].map(|x| x.max(-1).flatten(0, -1).max(0).reshape([]).maximum(0.0));
    let scale = (high + low).equals(0.0).select(1.0, divide(high + low, c.g.full([], 255.0)));
    let zero = quantized(divide(low, scale), None, Type::U8)?;
    Ok([quantized(divide(x, scale), Some(zero), Type::U8)?, scale, zero])
}

/// A vector has an entry for each row of a matrix.
fn by_rows(x: Tensor<'_>) -> Tensor<'_> {
    match x.shape()[..] {
        [1] => x.reshape([]),
        [_] => x.unsqueeze(-1),
        _ => x,
    }
}

fn require_bytes(c: &Call<'_, '_>, input: usize) -> Result<()> {
    ensure!(matches!(c.kind(input)?, Type::U8 | Type::I8), "input {} is not of 8 bits", input + 1);
    Ok(())
}

/// A left operand less its zero point, as floats.
pub(super) fn centered_rows<'g>(c: &Call<'_, 'g>, input: usize, zero: usize) -> Result<Tensor<'g>> {
    require_bytes(c, input)?;
    let x = c.input(input)?;
    Ok(c.optional(zero)?.map_or(x, |zero| x - by_rows(zero)).cast(DType::F32))
}

/// Weights less their zero point, in a form of `(outputs, depth, ...)` that `arrange` gives them.
/// `BF16` holds them exactly, and nothing that it multiplies is rounded.
fn centered_weights<'g>(
    c: &Call<'_, 'g>,
    [input, zero]: [usize; 2],
    arrange: for<'a> fn(Tensor<'a>, Option<Tensor<'a>>) -> Tensor<'a>,
) -> Result<Tensor<'g>> {
    require_bytes(c, input)?;
    let values = Vec::from_iter([Some(c.value(input)?), c.value(zero).ok()].into_iter().flatten());
    c.builder.packed(c.op, &values, |it| arrange(it[0], it.get(1).copied()).cast(DType::BF16))
}

/// The exact sum of `part` over ranges of a depth, of which each step has `taps` weights.
fn in_exact_parts<'g>(
    depth: usize,
    taps: usize,
    part: impl Fn(std::ops::Range<usize>) -> Tensor<'g>,
) -> Tensor<'g> {
    let len = (MAX_EXACT_WEIGHT / 255 / taps.max(1)).max(1);
    let parts = (0..depth.max(1))
        .step_by(len)
        .map(|start| part(start..depth.min(start + len)).cast(DType::I32));
    parts.reduce(|a, b| a + b).expect("there is a first part")
}

/// `I32`. `weights` are the inputs with the right operand and its zero point.
pub(super) fn integer_product<'g>(
    c: &Call<'_, 'g>,
    x: Tensor<'g>,
    weights: [usize; 2],
) -> Result<Tensor<'g>> {
    let rows = centered_weights(c, weights, |weights, zero| {
        let weights = if weights.shape().len() == 1 { weights.unsqueeze(1) } else { weights };
        zero.map_or(weights, |zero| weights - zero).transpose(-1, -2)
    })?;
    let (was_vector, depth) = (c.shape(weights[0])?.len() == 1, rows.extent(-1));
    ensure!(x.extent(-1) == depth && depth <= 1 << 24, "its operands do not suit each other");
    Ok(in_exact_parts(depth, 1, |part| {
        times_rows(x.slice(-1, part.clone()), rows.slice(-1, part), was_vector)
    }))
}

fn integer_conv<'g>(c: &Call<'_, 'g>, zero: usize, weights: [usize; 2]) -> Result<Tensor<'g>> {
    let filters = centered_weights(c, weights, |filters, zero| {
        zero.map_or(filters, |zero| filters - along_channels(zero, filters.shape().len() + 1))
    })?;
    let (x, conv, groups) =
        (centered_rows(c, 0, zero)?, options(c, weights[0])?, c.count("group")?);
    let (shape, kernel) = (c.shape(0)?, c.shape(weights[0])?);
    let grouped = x.reshape([&[shape[0], groups, kernel[1]], &shape[2..]].concat());
    c.g.check()?;
    Ok(in_exact_parts(kernel[1], kernel[2..].iter().product(), |part| {
        grouped.slice(2, part.clone()).flatten(1, 2).conv(filters.slice(1, part), &conv)
    }))
}

fn unpack<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (format, shape, bytes) =
        (c.text("format")?, to_shape(c.int_list("shape")?)?, &c.array(0)?.bytes);
    let is_named =
        |dtype: &&DType| dtype.is_quantized() && format == format!("gguf:{dtype}").to_lowercase();
    let Some(&dtype) = DType::ALL.iter().find(is_named) else { refuse!("the format {format:?}") };
    let is_whole = shape.last().is_some_and(|len| len.is_multiple_of(dtype.block_len()));
    ensure!(
        is_whole && bytes.len() == dtype.bytes(shape.elements()),
        "its bytes are not {dtype} {shape}"
    );
    let values = Vec::from_iter(dtype.decode(bytes)?.into_iter().map(f64::from));
    known(Array::from_floats(output_kind(c, Type::F32)?, shape, &values))
}
