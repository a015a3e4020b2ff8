//! How quantized tensors lie in device memory.
//!
//! GGUF interleaves scales and quants in blocks of awkward sizes such as 18 bytes. On the device
//! each row is stored as planes instead: one field of all its blocks, then the next field, padded
//! to 16 bytes at the end. Neighbouring lanes then load neighbouring 16-byte runs of quants, and a
//! tensor can still be viewed or split at any row. Other types are stored as they are.
//!
//! `kernels/formats/` holds the matching decoders.

use std::ops::Range;

use rayon::prelude::*;

use super::{DType, TensorInfo};
use crate::error::{Error, Result};

/// The largest block of any format.
const MAX_BLOCK_BYTES: usize = 256;

struct Format {
    /// The bytes of a block that go into each plane, the most strictly aligned first.
    planes: &'static [Range<usize>],
    /// Reorders a block's bits, so that each run of 32 elements has bytes of its own.
    regroup: Option<fn(&mut [u8])>,
    /// Undoes `regroup`.
    restore: Option<fn(&mut [u8])>,
}

fn format(dtype: DType) -> Result<Format> {
    let plain = |planes| Format { planes, regroup: None, restore: None };
    let regrouped = |planes, to, from| Format { planes, regroup: Some(to), restore: Some(from) };
    Ok(match dtype {
        DType::Q4_0 => plain(&[2..18, 0..2]),
        DType::Q5_0 => plain(&[6..22, 2..6, 0..2]),
        DType::Q8_0 => plain(&[2..18, 18..34, 0..2]),
        DType::Q4_K => regrouped(&[16..144, 0..16], regroup_q4_k, regroup_q4_k),
        DType::Q5_K => regrouped(&[48..176, 0..16, 16..48], regroup_q5_k, regroup_q5_k),
        DType::Q6_K => {
            regrouped(&[0..128, 128..192, 192..208, 208..210], regroup_q6_k, restore_q6_k)
        }
        _ => return Err(Error::Unsupported(format!("{dtype} tensors do not run on Vulkan"))),
    })
}

/// Where each plane starts in a row, in bytes for each of the row's blocks.
pub(crate) fn plane_starts(dtype: DType) -> Result<Vec<usize>> {
    let planes = format(dtype)?.planes;
    Ok((0..planes.len()).map(|plane| planes[..plane].iter().map(Range::len).sum()).collect())
}

/// The device size of a row of `len` elements.
pub(crate) fn row_bytes(dtype: DType, len: usize) -> usize {
    dtype.bytes(len).next_multiple_of(if dtype.is_quantized() { 16 } else { 1 })
}

/// The memory that a tensor takes on the device: a multiple of 16 bytes.
pub(crate) fn tensor_bytes(info: &TensorInfo) -> u64 {
    let row = row_bytes(info.dtype, info.shape.row_len());
    (info.shape.rows() as u64 * row as u64).next_multiple_of(16)
}

/// Turns whole rows of `len` elements from GGUF's layout into the device's, in parallel.
pub(crate) fn pack(dtype: DType, len: usize, gguf: &[u8], device: &mut [u8]) -> Result<()> {
    if !dtype.is_quantized() {
        const TASK_BYTES: usize = 1 << 20;
        let tasks =
            device[..gguf.len()].par_chunks_mut(TASK_BYTES).zip(gguf.par_chunks(TASK_BYTES));
        tasks.for_each(|(to, from)| to.copy_from_slice(from));
        return Ok(());
    }
    let format = format(dtype)?;
    let (blocks, size) = (len / dtype.block_len(), row_bytes(dtype, len));
    let rows = device.par_chunks_mut(size).zip(gguf.par_chunks(dtype.bytes(len)));
    // A row is put together in cached memory, because `device` may be write-combined.
    rows.with_min_len(64).for_each_init(
        || (vec![0; size], Vec::new()),
        |(row, regrouped), (to, mut from)| {
            if let Some(regroup) = format.regroup {
                from.clone_into(regrouped);
                regrouped.chunks_exact_mut(dtype.block_bytes()).for_each(regroup);
                from = regrouped;
            }
            let mut rest = &mut row[..];
            for field in format.planes {
                let plane;
                (plane, rest) = rest.split_at_mut(blocks * field.len());
                copy_field(from.chunks_exact(dtype.block_bytes()), field, plane);
            }
            to.copy_from_slice(row);
        },
    );
    Ok(())
}

fn copy_field<'a>(blocks: impl Iterator<Item = &'a [u8]>, field: &Range<usize>, plane: &mut [u8]) {
    // With a constant length, the short fields are single moves rather than calls of memcpy.
    fn fixed<'a, const LEN: usize>(from: impl Iterator<Item = &'a [u8]>, plane: &mut [u8]) {
        plane
            .as_chunks_mut::<LEN>()
            .0
            .iter_mut()
            .zip(from)
            .for_each(|(to, x)| to.copy_from_slice(x));
    }
    let fields = blocks.map(|block| &block[field.clone()]);
    match field.len() {
        2 => fixed::<2>(fields, plane),
        4 => fixed::<4>(fields, plane),
        16 => fixed::<16>(fields, plane),
        len => plane.chunks_exact_mut(len).zip(fields).for_each(|(to, x)| to.copy_from_slice(x)),
    }
}

/// The inverse of [`pack`].
pub(crate) fn unpack(dtype: DType, len: usize, device: &[u8], gguf: &mut [u8]) -> Result<()> {
    if !dtype.is_quantized() {
        gguf.copy_from_slice(&device[..gguf.len()]);
        return Ok(());
    }
    let format = format(dtype)?;
    let rows = gguf.chunks_mut(dtype.bytes(len)).zip(device.chunks(row_bytes(dtype, len)));
    for (row, mut rest) in rows {
        for field in format.planes {
            for block in row.chunks_exact_mut(dtype.block_bytes()) {
                block[field.clone()].copy_from_slice(&rest[..field.len()]);
                rest = &rest[field.len()..];
            }
        }
        if let Some(restore) = format.restore {
            row.chunks_exact_mut(dtype.block_bytes()).for_each(restore);
        }
    }
    Ok(())
}

/// K formats keep two runs of 32 elements in the low and the high nibbles of 32 bytes. This gives
/// each run 16 bytes, with elements `i` and `i + 16` in byte `i` as in Q4_0. Its own inverse.
fn transpose_nibbles(bytes: &mut [u8]) {
    for pair in bytes.as_chunks_mut::<32>().0 {
        let (first, second) = pair.split_at_mut(16);
        for (a, b) in first.iter_mut().zip(second) {
            (*a, *b) = (*a & 0x0f | *b << 4, *a >> 4 | *b & 0xf0);
        }
    }
}

/// Reads each byte position of `N` words as a matrix of `N × N` bit fields, and transposes it:
/// field `i` of word `j` becomes field `j` of word `i`. Its own inverse.
fn transpose_fields<const N: usize>(bytes: &mut [u8]) {
    let bits = 8 / N;
    let mask = 0x0101_0101 * ((1 << bits) - 1);
    let words = bytes.as_chunks_mut::<4>().0;
    let old: [u32; N] = std::array::from_fn(|j| u32::from_le_bytes(words[j]));
    for (i, word) in words.iter_mut().enumerate() {
        let fields =
            old.iter().enumerate().map(|(j, old)| (old >> (bits * i) & mask) << (bits * j));
        *word = fields.fold(0, |word, field| word | field).to_le_bytes();
    }
}

/// Permutes the equal parts of `bytes`: part `i` becomes what part `order[i]` was.
fn reorder(bytes: &mut [u8], order: &[usize]) {
    let mut old = [0; MAX_BLOCK_BYTES];
    old[..bytes.len()].copy_from_slice(bytes);
    let len = bytes.len() / order.len();
    for (part, from) in bytes.chunks_exact_mut(len).zip(order) {
        part.copy_from_slice(&old[from * len..][..len]);
    }
}

fn regroup_q4_k(block: &mut [u8]) {
    transpose_nibbles(&mut block[16..]);
}

fn regroup_q5_k(block: &mut [u8]) {
    transpose_fields::<8>(&mut block[16..48]);
    transpose_nibbles(&mut block[48..]);
}

/// In each half of a Q6_K block, runs 0 and 2 share bytes, and so do runs 1 and 3.
const Q6_K_RUNS: [usize; 8] = [0, 2, 1, 3, 4, 6, 5, 7];

fn regroup_q6_k(block: &mut [u8]) {
    transpose_nibbles(&mut block[..128]);
    reorder(&mut block[..128], &Q6_K_RUNS);
    for high_bits in block[128..192].as_chunks_mut::<32>().0 {
        high_bits.chunks_exact_mut(16).for_each(transpose_fields::<4>);
        reorder(high_bits, &[0, 4, 1, 5, 2, 6, 3, 7]);
    }
}

fn restore_q6_k(block: &mut [u8]) {
    reorder(&mut block[..128], &Q6_K_RUNS);
    transpose_nibbles(&mut block[..128]);
    for high_bits in block[128..192].as_chunks_mut::<32>().0 {
        reorder(high_bits, &[0, 2, 4, 6, 1, 3, 5, 7]);
        high_bits.chunks_exact_mut(16).for_each(transpose_fields::<4>);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unpacking_restores_every_bit() {
        let formats = DType::ALL.iter().filter(|dtype| format(**dtype).is_ok());
        assert!(formats.clone().count() >= 6);
        for &dtype in formats {
            let info = TensorInfo::new("", dtype, [2, 3 * dtype.block_len()]);
            let noise = |i: usize| ((i as u32).wrapping_mul(0x9e37_79b9) >> 13) as u8;
            let gguf: Vec<u8> = (0..info.bytes()).map(noise).collect();
            let mut device = vec![0; tensor_bytes(&info) as usize];
            pack(dtype, info.shape[1], &gguf, &mut device).unwrap();
            let mut back = vec![0; gguf.len()];
            unpack(dtype, info.shape[1], &device, &mut back).unwrap();
            assert_eq!(back, gguf, "{dtype}");
        }
    }
}
