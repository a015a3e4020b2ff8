//! Block formats: from their bytes to numbers, and back.
//!
//! However a format packs its bits, it stores small integers, with a scale and a bias for each
//! 16 of them. [`unpack`] brings every format to that form, the [`Chunk`], so that code which
//! reads quantized data is written once.

mod chunk;
pub(crate) mod codebooks;
mod fit;
mod pack;
mod scales;
#[cfg(test)]
mod tests;
mod unpack;

use half::{bf16, f16};

use super::types::DType;
use crate::error::{Error, Result};
pub(crate) use chunk::Chunk;
pub(crate) use scales::{has_large_scales, has_plain_scales};
pub(crate) use unpack::{FP4_LEVELS, Packing, half_power_of_two, packing, unpack};

/// The elements in the longest block of any type.
const MAX_BLOCK_LEN: usize = 256;

/// Fills `out` from whole blocks of `dtype`. `bytes` need not be aligned.
///
/// Integers and `F64` are rounded to the nearest `f32`.
pub(crate) fn decode(dtype: DType, bytes: &[u8], out: &mut [f32]) {
    fn each<const N: usize>(bytes: &[u8], out: &mut [f32], read: impl Fn([u8; N]) -> f32) {
        for (value, element) in out.iter_mut().zip(bytes.as_chunks().0) {
            *value = read(*element);
        }
    }

    assert_eq!(bytes.len() * dtype.block_len(), out.len() * dtype.block_bytes());
    match dtype {
        DType::F32 => each(bytes, out, f32::from_le_bytes),
        DType::F16 => each(bytes, out, |element| f16::from_le_bytes(element).to_f32()),
        DType::BF16 => each(bytes, out, |element| bf16::from_le_bytes(element).to_f32()),
        DType::F64 => each(bytes, out, |element| f64::from_le_bytes(element) as f32),
        DType::I8 => each(bytes, out, |element| i8::from_le_bytes(element).into()),
        DType::U8 => each(bytes, out, |[byte]| byte.into()),
        DType::Bool => each(bytes, out, |[flag]| f32::from(flag != 0)),
        DType::I16 => each(bytes, out, |element| i16::from_le_bytes(element).into()),
        DType::I32 => each(bytes, out, |element| i32::from_le_bytes(element) as f32),
        DType::I64 => each(bytes, out, |element| i64::from_le_bytes(element) as f32),
        _ => {
            let mut chunks = [Chunk::default(); MAX_BLOCK_LEN / Chunk::LEN];
            let runs = bytes.chunks(dtype.bytes(MAX_BLOCK_LEN));
            for (blocks, values) in runs.zip(out.chunks_mut(MAX_BLOCK_LEN)) {
                let chunks = &mut chunks[..values.len() / Chunk::LEN];
                unpack(dtype, blocks, chunks);
                for (values, chunk) in values.as_chunks_mut().0.iter_mut().zip(chunks) {
                    *values = chunk.values();
                }
            }
        }
    }
}

/// Fills `out` with `values` as whole blocks of `dtype`.
///
/// A block that holds a NaN or an infinity decodes to values that are not finite.
pub(crate) fn encode(dtype: DType, values: &[f32], out: &mut [u8]) -> Result<()> {
    fn each<const LEN: usize, const BYTES: usize>(
        values: &[f32],
        out: &mut [u8],
        pack: impl Fn(&[f32; LEN]) -> [u8; BYTES],
    ) {
        for (block, values) in out.as_chunks_mut().0.iter_mut().zip(values.as_chunks().0) {
            *block = pack(values);
        }
    }

    if !values.len().is_multiple_of(dtype.block_len()) {
        let (count, len) = (values.len(), dtype.block_len());
        return Err(Error::Invalid(format!(
            "{count} values are not whole {dtype} blocks of {len}"
        )));
    }
    assert_eq!(out.len(), dtype.bytes(values.len()));
    match dtype {
        DType::F32 => each(values, out, |&[value]| value.to_le_bytes()),
        DType::F16 => each(values, out, |&[value]| f16::from_f32(value).to_le_bytes()),
        DType::BF16 => each(values, out, |&[value]| bf16::from_f32(value).to_le_bytes()),
        DType::Q4_0 => each(values, out, pack::q4_0),
        DType::Q4_1 => each(values, out, pack::q4_1),
        DType::Q5_0 => each(values, out, pack::q5_0),
        DType::Q5_1 => each(values, out, pack::q5_1),
        DType::Q8_0 => each(values, out, pack::q8_0),
        DType::IQ4_NL => each(values, out, pack::iq4_nl),
        DType::Q4_K => each(values, out, pack::q4_k),
        DType::Q5_K => each(values, out, pack::q5_k),
        DType::Q6_K => each(values, out, pack::q6_k),
        _ => {
            return Err(Error::Unsupported(format!(
                "cannot encode {dtype}, only F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, \
                 Q5_K, Q6_K and IQ4_NL"
            )));
        }
    }
    Ok(())
}

impl DType {
    /// The numbers that whole blocks of this type stand for.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the bytes are not whole blocks.
    pub fn decode(self, bytes: &[u8]) -> Result<Vec<f32>> {
        let (count, size) = (bytes.len(), self.block_bytes());
        if !count.is_multiple_of(size) {
            let message = format!("{count} bytes are not whole {self} blocks of {size} bytes");
            return Err(Error::Invalid(message));
        }
        let mut values = vec![0.0; count / size * self.block_len()];
        decode(self, bytes, &mut values);
        Ok(values)
    }

    /// Rounds `values` to whole blocks of this type.
    ///
    /// This works for `F32`, `F16`, `BF16`, `Q4_0`, `Q4_1`, `Q5_0`, `Q5_1`, `Q8_0`, `Q4_K`,
    /// `Q5_K`, `Q6_K` and `IQ4_NL`. The other types can only be decoded.
    ///
    /// ```
    /// use vkgraph::DType;
    ///
    /// let block = DType::Q4_0.encode(&[0.5; 32])?;
    /// assert_eq!(block.len(), 18);
    /// assert_eq!(DType::Q4_0.decode(&block)?, [0.5; 32]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the values are not whole blocks, or the type is not one of those.
    pub fn encode(self, values: &[f32]) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.bytes(values.len())];
        encode(self, values, &mut bytes)?;
        Ok(bytes)
    }
}
