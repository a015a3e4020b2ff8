//! Numbers and text in JSON, so that they come back the same and harm no reader.

use std::fmt;

use half::{bf16, f16};
use serde::de::{DeserializeOwned, Error, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::dtype::{DType, blocks};
use crate::graph::expr::Real;
use crate::graph::{Checked, require};

pub(super) fn parse<T: DeserializeOwned>(json: &str) -> Checked<T> {
    serde_json::from_str(json).map_err(|error| {
        // The parser quotes the file, at any length and with its control characters.
        let (message, line, column) = (error.to_string(), error.line(), error.column());
        let place = format!(" at line {line} column {column}");
        let cause = format!("{:.600}", message.strip_suffix(&place).unwrap_or(&message));
        cause.replace(is_unprintable, "\u{fffd}") + &place
    })
}

/// JSON that is safe to print: the serializer itself escapes only ASCII's control characters.
pub(super) fn harmless_json(value: &impl Serialize) -> Checked<String> {
    let json = serde_json::to_string(value).map_err(|error| error.to_string())?;
    if !json.contains(is_unprintable) {
        return Ok(json);
    }
    let spell = |c| if is_unprintable(c) { format!("\\u{:04x}", c as u32) } else { c.into() };
    Ok(json.chars().map(spell).collect())
}

fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A JSON number, or `"inf"`, `"-inf"` or `"nan"`.
#[derive(Clone, Copy)]
pub(super) enum Number {
    Float(f64),
    /// Kept apart, because an `f64` does not hold every `i64`.
    Integer(i64),
}

impl Number {
    /// Rounds the digits that were read. Rounding their `f64` instead can miss by a bit.
    fn float(self) -> f32 {
        match self {
            Self::Float(x) => format!("{x:e}").parse().unwrap_or(x as f32),
            Self::Integer(n) => n as f32,
        }
    }

    /// The same number as an element of `dtype`, whose Rust type is `T`.
    fn integer<T: TryFrom<i64>>(self, dtype: DType) -> Checked<T> {
        let misfit = |number: &dyn fmt::Display| format!("{number} does not fit in {dtype}");
        let integer = match self {
            Self::Integer(n) => n,
            // From 2⁵³ on, parsing may have rounded the digits.
            Self::Float(x) if x.fract() == 0.0 && x.abs() < 2_f64.powi(53) => x as i64,
            Self::Float(x) => return Err(misfit(&x)),
        };
        T::try_from(integer).map_err(|_| misfit(&integer))
    }
}

impl From<Real> for Number {
    fn from(real: Real) -> Self {
        Self::Float(real.get().into())
    }
}

impl From<Number> for Real {
    fn from(number: Number) -> Self {
        Self::new(number.float())
    }
}

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let wide = match *self {
            Self::Float(x) => x,
            Self::Integer(n) => return to.serialize_i64(n),
        };
        if !wide.is_finite() {
            to.serialize_str(&wide.to_string().to_lowercase())
        } else if f64::from(wide as i32).to_bits() == wide.to_bits() {
            to.serialize_i32(wide as i32)
        } else {
            to.serialize_f32(wide as f32)
        }
    }
}

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(NumberVisitor)
    }
}

struct NumberVisitor;

impl Visitor<'_> for NumberVisitor {
    type Value = Number;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a number within the range of F32, "inf", "-inf" or "nan""#)
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<Number, E> {
        let is_in_range = (value as f32).is_finite();
        is_in_range
            .then_some(Number::Float(value))
            .ok_or_else(|| E::invalid_value(Unexpected::Float(value), &self))
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<Number, E> {
        Ok(Number::Integer(value))
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<Number, E> {
        Ok(value.try_into().map_or(Number::Float(value as f64), Number::Integer))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Number, E> {
        match text {
            "inf" => Ok(Number::Float(f64::INFINITY)),
            "-inf" => Ok(Number::Float(f64::NEG_INFINITY)),
            "nan" => Ok(Number::Float(f64::NAN)),
            _ => Err(E::invalid_value(Unexpected::Str(text), &self)),
        }
    }
}

/// A constant's elements.
pub(super) fn numbers(dtype: DType, bytes: &[u8]) -> Vec<Number> {
    fn integers<const SIZE: usize>(bytes: &[u8], read: fn([u8; SIZE]) -> i64) -> Vec<Number> {
        bytes.as_chunks().0.iter().map(|&element| Number::Integer(read(element))).collect()
    }

    match dtype {
        DType::I32 => integers(bytes, |element| i32::from_le_bytes(element).into()),
        DType::I64 => integers(bytes, i64::from_le_bytes),
        _ => {
            let mut floats = vec![0.0; bytes.len() / dtype.block_bytes() * dtype.block_len()];
            blocks::decode(dtype, bytes, &mut floats);
            floats.into_iter().map(|x| Number::Float(x.into())).collect()
        }
    }
}

/// The reverse. Floats are rounded to the type, and integers must fit it.
pub(super) fn bytes(dtype: DType, numbers: &[Number]) -> Checked<Vec<u8>> {
    let mut bytes = Vec::new();
    for &x in numbers {
        match dtype {
            DType::F32 => bytes.extend(x.float().to_le_bytes()),
            DType::F16 => bytes.extend(f16::from_f32(x.float()).to_le_bytes()),
            DType::BF16 => bytes.extend(bf16::from_f32(x.float()).to_le_bytes()),
            DType::I64 => bytes.extend(x.integer::<i64>(dtype)?.to_le_bytes()),
            DType::I32 => bytes.extend(x.integer::<i32>(dtype)?.to_le_bytes()),
            DType::I8 => bytes.extend(x.integer::<i8>(dtype)?.to_le_bytes()),
            DType::U8 => bytes.push(x.integer(dtype)?),
            DType::Bool => {
                let flag = x.integer(dtype)?;
                require!(flag <= 1, "{flag} does not fit in {dtype}");
                bytes.push(flag);
            }
            _ => return Err(format!("a constant cannot be {dtype}")),
        }
    }
    Ok(bytes)
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
