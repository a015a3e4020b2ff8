//! Panels of rows, and what multiplies them.

use super::simd::Wide;
use crate::dtype::DType;
use crate::dtype::blocks::{Chunk, unpack};

/// The most inputs that a kernel keeps sums for.
pub(in crate::backend::cpu) const MAX_INPUTS: usize = 132;

/// How far ahead weights are requested. The processor's own prefetcher stops at each page.
pub(super) const PREFETCH_BYTES: usize = 4096;

/// Evenly spaced rows, each unbroken in memory.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Panel<'a> {
    pub dtype: DType,
    /// From the first row on.
    pub bytes: &'a [u8],
    /// The bytes from one row to the next.
    pub stride: usize,
    pub rows: usize,
    pub row_len: usize,
}

impl<'a> Panel<'a> {
    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [u8] {
        &self.bytes[row * self.stride..]
    }

    /// The same quantized rows, as chunks in `scratch`.
    pub fn unpacked(self, scratch: &mut [Chunk]) -> Panel<'_> {
        let (len, bytes) = (self.row_len / Chunk::LEN, self.dtype.bytes(self.row_len));
        for (row, chunks) in scratch.chunks_mut(len).take(self.rows).enumerate() {
            unpack(self.dtype, &self.row(row)[..bytes], chunks);
        }
        Panel { bytes: bytemuck::cast_slice(scratch), stride: len * size_of::<Chunk>(), ..self }
    }
}

/// A vector, and the place for its dot product with each row of a panel.
pub(in crate::backend::cpu) struct Product<'a, T> {
    pub input: &'a [T],
    pub out: &'a mut [f32],
}

pub(super) struct Multiply<'a, 'b, T> {
    pub panel: Panel<'a>,
    pub products: &'a mut [Product<'b, T>],
}

/// Fills `out` from the first lanes.
#[inline(always)]
pub(super) fn store<W: Wide>(wide: W, vector: W::Vector, out: &mut [f32]) {
    // A constant length makes the usual case one instruction.
    if out.len() == W::LANES {
        out.copy_from_slice(&wide.floats(vector)[..W::LANES]);
    } else {
        out.iter_mut().zip(wide.floats(vector)).for_each(|(out, lane)| *out = lane);
    }
}
