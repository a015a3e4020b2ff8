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

/// An `f32` or an `i32`: a JSON number, or `"inf"`, `"-inf"` or `"nan"`.
#[derive(Clone, Copy)]
pub(super) struct Number(f64);

impl Number {
    /// Rounds the digits that were read. Rounding their `f64` instead can miss by a bit.
    fn narrowed(self) -> f32 {
        format!("{:e}", self.0).parse().unwrap_or(self.0 as f32)
    }
}

impl From<Real> for Number {
    fn from(real: Real) -> Self {
        Self(real.get().into())
    }
}

impl From<Number> for Real {
    fn from(number: Number) -> Self {
        Self::new(number.narrowed())
    }
}

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let wide = self.0;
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
        from.deserialize_any(NumberVisitor).map(Self)
    }
}

struct NumberVisitor;

impl Visitor<'_> for NumberVisitor {
    type Value = f64;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a number within the range of F32, "inf", "-inf" or "nan""#)
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<f64, E> {
        let is_in_range = (value as f32).is_finite();
        is_in_range
            .then_some(value)
            .ok_or_else(|| E::invalid_value(Unexpected::Float(value), &self))
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<f64, E> {
        Ok(value as f64)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<f64, E> {
        Ok(value as f64)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<f64, E> {
        match text {
            "inf" => Ok(f64::INFINITY),
            "-inf" => Ok(f64::NEG_INFINITY),
            "nan" => Ok(f64::NAN),
            _ => Err(E::invalid_value(Unexpected::Str(text), &self)),
        }
    }
}

/// A constant's elements.
pub(super) fn numbers(dtype: DType, bytes: &[u8]) -> Vec<Number> {
    if dtype == DType::I32 {
        return bytes.as_chunks().0.iter().map(|&x| Number(i32::from_le_bytes(x).into())).collect();
    }
    let mut floats = vec![0.0; bytes.len() / dtype.block_bytes() * dtype.block_len()];
    blocks::decode(dtype, bytes, &mut floats);
    floats.into_iter().map(|x| Number(x.into())).collect()
}

/// The reverse. Floats are rounded to the type, and integers must fit it.
pub(super) fn bytes(dtype: DType, numbers: &[Number]) -> Checked<Vec<u8>> {
    let mut bytes = Vec::new();
    for &Number(x) in numbers {
        let fits = |integer: f64| {
            require!(integer == x, "{x} is not an {dtype}");
            Ok(())
        };
        match dtype {
            DType::F32 => bytes.extend((Number(x).narrowed()).to_le_bytes()),
            DType::F16 => bytes.extend(f16::from_f32(Number(x).narrowed()).to_le_bytes()),
            DType::BF16 => bytes.extend(bf16::from_f32(Number(x).narrowed()).to_le_bytes()),
            DType::I32 => {
                fits((x as i32).into()).map(|()| bytes.extend((x as i32).to_le_bytes()))?
            }
            DType::I8 => fits((x as i8).into()).map(|()| bytes.extend((x as i8).to_le_bytes()))?,
            DType::Bool => fits(f64::from(x != 0.0)).map(|()| bytes.push(u8::from(x != 0.0)))?,
            _ => return Err(format!("a constant cannot be {dtype}")),
        }
    }
    Ok(bytes)
}
