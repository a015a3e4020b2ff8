//! Elementwise arithmetic, comparisons, logic and casts.

use super::{ANY, Op, op};
use crate::onnx::array::Type;
use crate::onnx::call::{Call, Outputs, known, typed, wrapped};
use crate::onnx::refuse;
use crate::onnx::value::held_as;
use crate::{DType, Result, Tensor};

pub(super) const OPS: &[Op] = &[
    op("Add", 2, "", |c| c.number(c.wide(0)? + c.wide(1)?)),
    op("Sub", 2, "", |c| c.number(c.wide(0)? - c.wide(1)?)),
    op("Mul", 2, "", |c| c.number(c.wide(0)? * c.wide(1)?)),
    op("Div", 2, "", divide),
    op("Mod", 2, "fmod=0", |c| {
        let (x, y) = (c.input(0)?, c.input(1)?);
        c.one(if c.flag("fmod")? { x.fmod(y) } else { x.remainder(y) })
    }),
    op("Pow", 2, "", power),
    op("Neg", 1, "", |c| c.number(-c.wide(0)?)),
    op("Abs", 1, "", |c| c.number(c.wide(0)?.abs())),
    op("Sign", 1, "", |c| {
        let x = c.input(0)?;
        c.one(x.gt(0).select(1, x.lt(0).select(-1, x)))
    }),
    op("Sum", ANY, "", |c| c.number(combined(c, |a, b| a + b)?)),
    op("Mean", ANY, "", |c| c.one(combined(c, |a, b| a + b)? / c.values.len() as f32)),
    op("Min", ANY, "", |c| c.one(combined(c, Tensor::minimum)?)),
    op("Max", ANY, "", |c| c.one(combined(c, Tensor::maximum)?)),
    op("Clip", 3, "min:float max:float", |c| {
        let bound = |at, name| Ok(c.optional(at)?.or(c.float(name).ok().map(|x| c.g.full([], x))));
        let (low, high): (Result<_>, Result<_>) = (bound(1, "min"), bound(2, "max"));
        let x = low?.into_iter().fold(c.input(0)?, Tensor::maximum);
        c.one(high?.into_iter().fold(x, Tensor::minimum))
    }),
    op("Reciprocal", 1, "", |c| c.one(1.0 / c.floats(0)?)),
    op("Sqrt", 1, "", |c| c.one(c.floats(0)?.sqrt())),
    op("Exp", 1, "", |c| c.one(c.floats(0)?.exp())),
    op("Expm1", 1, "", |c| c.one(c.floats(0)?.expm1())),
    op("Log", 1, "", |c| c.one(c.floats(0)?.log())),
    op("Log1p", 1, "", |c| c.one(log1p(c.floats(0)?))),
    op("Erf", 1, "", |c| c.one(c.floats(0)?.erf())),
    op("Floor", 1, "", |c| c.one(c.input(0)?.floor())),
    op("Ceil", 1, "", |c| c.one(c.input(0)?.ceil())),
    op("Round", 1, "", |c| c.one(c.input(0)?.round_even())),
    op("Sin", 1, "", |c| c.one(c.floats(0)?.sin())),
    op("Cos", 1, "", |c| c.one(c.floats(0)?.cos())),
    op("Tan", 1, "", |c| of(c, |x| x.sin() / x.cos())),
    op("Asin", 1, "", |c| of(c, |x| x.atan2(((1.0 - x) * (1.0 + x)).sqrt()))),
    op("Acos", 1, "", |c| of(c, |x| ((1.0 - x) * (1.0 + x)).sqrt().atan2(x))),
    op("Atan", 1, "", |c| of(c, Tensor::atan)),
    op("Sinh", 1, "", |c| of(c, |x| 0.5 * x.expm1() - 0.5 * (-x).expm1())),
    op("Cosh", 1, "", |c| of(c, |x| 0.5 * x.exp() + 0.5 * (-x).exp())),
    op("Asinh", 1, "", |c| {
        of(c, |x| {
            x.sign() * inverse_hyperbolic(x.abs(), x.abs() + x * x / (1.0 + (1.0 + x * x).sqrt()))
        })
    }),
    op("Acosh", 1, "", |c| {
        of(c, |x| inverse_hyperbolic(x, x - 1.0 + (x - 1.0).sqrt() * (x + 1.0).sqrt()))
    }),
    op("Atanh", 1, "", |c| of(c, |x| 0.5 * (log1p(x) - log1p(-x)))),
    op("Equal", 2, "", |c| typed(c.input(0)?.equals(c.input(1)?), Type::Bool)),
    op("Less", 2, "", |c| typed(c.input(0)?.lt(c.input(1)?), Type::Bool)),
    op("LessOrEqual", 2, "", |c| typed(c.input(0)?.le(c.input(1)?), Type::Bool)),
    op("Greater", 2, "", |c| typed(c.input(0)?.gt(c.input(1)?), Type::Bool)),
    op("GreaterOrEqual", 2, "", |c| typed(c.input(0)?.ge(c.input(1)?), Type::Bool)),
    op("IsNaN", 1, "", |c| typed(c.input(0)?.is_nan(), Type::Bool)),
    op("IsInf", 1, "detect_negative=1 detect_positive=1", |c| {
        let x = c.floats(0)?;
        let [negative, positive] = [c.flag("detect_negative")?, c.flag("detect_positive")?];
        typed(
            x.is_inf().select(x.lt(0).select(i32::from(negative), i32::from(positive)), 0),
            Type::Bool,
        )
    }),
    op("Not", 1, "", |c| c.one(!c.input(0)?)),
    op("And", 2, "", |c| c.one(c.input(0)? & c.input(1)?)),
    op("Or", 2, "", |c| c.one(c.input(0)? | c.input(1)?)),
    op("Xor", 2, "", |c| c.one(c.input(0)? ^ c.input(1)?)),
    op("Where", 3, "", |c| typed(c.input(0)?.select(c.input(1)?, c.input(2)?), c.kind(1)?)),
    op("BitwiseNot", 1, "", |c| c.number(-c.wide(0)? - 1)),
    op("BitwiseAnd", 2, "", |c| c.number(common_bits(c)?)),
    op("BitwiseOr", 2, "", |c| c.number(c.wide(0)? + c.wide(1)? - common_bits(c)?)),
    op("BitwiseXor", 2, "", |c| c.number(c.wide(0)? + c.wide(1)? - common_bits(c)? * 2)),
    op("BitShift", 2, "direction:text", shift),
    op("Cast", 1, "to:int saturate=1 round_mode=up", |c| cast(c, Type::numbered(c.int("to")?)?)),
    op("CastLike", 2, "saturate=1 round_mode=up", |c| cast(c, c.kind(1)?)).unread(&[1]),
];

/// A function of floats.
pub(super) fn of<'g>(c: &Call<'_, 'g>, function: impl Fn(Tensor<'g>) -> Tensor<'g>) -> Outputs<'g> {
    c.one(function(c.floats(0)?))
}

fn combined<'g>(
    c: &Call<'_, 'g>,
    join: fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>,
) -> Result<Tensor<'g>> {
    (1..c.values.len()).try_fold(c.wide(0)?, |total, at| Ok(join(total, c.wide(at)?)))
}

fn divide<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (x, y) = (c.wide(0)?, c.wide(1)?);
    c.number(match c.kind(0)? {
        // A single number is often a scale or a size, and costs nothing.
        Type::F32 if x.shape().elements() == 1 && y.shape().elements() == 1 => {
            c.builder.exact_quotient(x, y)
        }
        kind if kind.is_float() => x / y,
        // Rounded towards zero.
        _ => (x - x.fmod(y)).floor_div(y),
    })
}

fn power<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (x, exponent) = (c.wide(0)?, c.value(1)?);
    let keeps_shape = exponent.shape.len() <= c.shape(0)?.len();
    let y = match exponent.scalar().filter(|_| keeps_shape) {
        Some(2.0) if c.kind(0)?.is_float() => c.floats(0)? * c.floats(0)?,
        Some(3.0) if c.kind(0)?.is_float() => c.floats(0)? * c.floats(0)? * c.floats(0)?,
        _ if c.kind(0)?.is_float() => c.floats(0)?.pow(held_as(c.input(1)?, DType::F32)),
        // A GPU's power of floats may fall just short of a whole number.
        _ if exponent.kind.is_float() => {
            let y = c.floats(1)?;
            let real = x.cast(DType::F32).pow(y);
            y.equals(y.floor()).select(integer_power(x, y.cast(DType::I32)), real.cast(x.dtype()))
        }
        _ => integer_power(x, held_as(c.input(1)?, DType::I32)),
    };
    c.number(y)
}

fn integer_power<'g>(x: Tensor<'g>, exponent: Tensor<'g>) -> Tensor<'g> {
    if x.dtype() != DType::I64 {
        return x.pow(exponent);
    }
    // By squaring. Beyond 63, only -1, 0 and 1 have powers that fit.
    let small = x.clamp(-2, 2).cast(DType::I32).pow(exponent).cast(DType::I64);
    let (mut product, mut square) = (x.graph().constant(&[1_i64], []), x);
    for bit in 0..6 {
        product = exponent.floor_div(1 << bit).remainder(2).select(product * square, product);
        square = square * square;
    }
    (exponent.ge(0) & exponent.lt(64)).select(product, small)
}

/// `log(1 + x)`. Near 0 it is `2 atanh(x / (2 + x))`, whose series keeps its precision.
pub(super) fn log1p(x: Tensor<'_>) -> Tensor<'_> {
    let t = x / (2.0 + x);
    let tail =
        [11.0_f32, 9.0, 7.0, 5.0, 3.0].iter().fold(t * 0.0, |sum, n| (sum + 1.0 / n) * t * t);
    x.abs().lt(0.5).select(2.0 * t * (1.0 + tail), (1.0 + x).log())
}

/// `log(1 + excess)`, or `log(2x)` where the excess would overflow.
fn inverse_hyperbolic<'g>(x: Tensor<'g>, excess: Tensor<'g>) -> Tensor<'g> {
    x.gt(1e9).select(x.log() + std::f32::consts::LN_2, log1p(excess))
}

fn bits(kind: Type) -> Result<usize> {
    match (kind, kind.small_range()) {
        (_, Some(range)) => Ok(range.count().ilog2() as usize),
        (Type::I32, _) => Ok(32),
        (Type::I64, _) => Ok(64),
        _ => refuse!("the type {kind:?}"),
    }
}

/// The powers of two in a type, of which the last may wrap.
fn powers_of_two<'g>(c: &Call<'_, 'g>) -> Result<Tensor<'g>> {
    let len = bits(c.kind(0)?)?;
    Ok(match len {
        64 => c.g.constant(&Vec::from_iter((0..64).map(|bit| 1_i64 << bit)), [64]),
        _ => c.g.constant(&Vec::from_iter((0..len).map(|bit| 1_i32 << bit)), [len]),
    })
}

/// The bitwise and, as a sum over a new last axis of bits. Rounding down keeps two's complement.
fn common_bits<'g>(c: &Call<'_, 'g>) -> Result<Tensor<'g>> {
    let powers = powers_of_two(c)?;
    let spread = |x: Tensor<'g>| {
        let x = x.unsqueeze(-1);
        powers.lt(0).select(x.lt(0).cast(x.dtype()), x.floor_div(powers).remainder(2))
    };
    Ok((spread(c.wide(0)?) * spread(c.wide(1)?) * powers).sum(-1).squeeze(-1))
}

fn shift<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (x, by, len) = (c.wide(0)?, held_as(c.input(1)?, DType::I32), bits(c.kind(0)?)? as i32);
    let power = powers_of_two(c)?.get_rows(by.clamp(0, len - 1));
    let is_within = by.ge(0) & by.lt(len);
    c.number(match c.text("direction")? {
        "LEFT" => is_within.select(x * power, 0),
        "RIGHT" => (is_within & power.gt(0)).select(x.floor_div(power), x.lt(0).select(-1, 0)),
        other => refuse!("the direction {other:?}"),
    })
}

fn cast<'g>(c: &Call<'_, 'g>, to: Type) -> Outputs<'g> {
    let from = c.kind(0)?;
    if let Some(array) = c.value(0)?.array() {
        return known(array.cast(to));
    }
    let x = c.input(0)?;
    let y = match to {
        Type::F64 => refuse!("a cast to DOUBLE"),
        _ if to == from => x,
        Type::I64 if !from.is_float() && from != Type::Bool => x,
        Type::I64 if from == Type::Bool => x.cast(DType::I32),
        Type::F16 | Type::BF16 | Type::F32 | Type::Bool | Type::I64 => held_as(x, to.dtype()),
        _ if x.dtype() == DType::I64 => {
            // It wraps, where `cast` would saturate.
            let [half, whole] = [1_i64 << 31, 1 << 32].map(|n| c.g.constant(&[n], []));
            wrapped(((x + half).remainder(whole) - half).cast(DType::I32), to)
        }
        _ => wrapped(held_as(x, DType::I32), to),
    };
    typed(y, to)
}
