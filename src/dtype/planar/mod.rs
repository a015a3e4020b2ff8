//! How quantized tensors lie in device memory.
//!
//! GGUF interleaves scales and quants in blocks of awkward sizes such as 18 bytes. On the device
//! each row is stored as planes instead: one field of all its blocks, then the next field, padded
//! to 16 bytes at the end. Neighbouring lanes then load neighbouring runs of quants, and a tensor
//! can still be viewed or split at any row. Other types are stored as they are.
//!
//! `planes` says which bits of a block go where, and `kernels/formats/` has the matching decoders.

mod direct;
mod planes;
mod shuffle;

use std::ops::Range;
use std::sync::OnceLock;

use rayon::prelude::*;

use super::shape::TensorInfo;
use super::types::DType;
use direct::Direct;
use shuffle::Shuffle;

/// What one thread repacks at a time: little enough to stay in its cache.
const TASK_BYTES: usize = 64 << 10;

struct Format {
    /// Puts a block's bits in the order of the planes, unless they are there in whole bytes.
    shuffle: Option<Shuffle>,
    /// The bytes of a shuffled block that go into each plane.
    planes: Vec<Range<usize>>,
    /// How each plane is made of an unshuffled block, if all can be.
    direct: Option<Vec<Direct>>,
}

impl Format {
    fn of(dtype: DType) -> &'static Self {
        static FORMATS: [OnceLock<Format>; DType::ALL.len()] = [const { OnceLock::new() }; _];
        FORMATS[dtype as usize].get_or_init(|| Self::new(&planes::of(dtype)))
    }

    fn new(planes: &[planes::Bits]) -> Self {
        let direct = planes.iter().map(Direct::of).collect();
        let in_place = |plane: &planes::Bits| {
            let bytes = plane[0] / 8..(plane[0] + plane.len()) / 8;
            (*plane == planes::bytes(bytes.clone())).then_some(bytes)
        };
        if let Some(planes) = planes.iter().map(in_place).collect() {
            return Self { shuffle: None, planes, direct };
        }
        let in_turn = planes.iter().scan(0, |end, plane| {
            let start = std::mem::replace(end, *end + plane.len() / 8);
            Some(start..*end)
        });
        Self { shuffle: Some(Shuffle::new(&planes.concat())), planes: in_turn.collect(), direct }
    }
}

/// For each plane of a quantized type, the bits of GGUF's block that it holds.
pub(crate) fn planes(dtype: DType) -> Vec<Vec<usize>> {
    planes::of(dtype)
}

/// The device size of a row of `len` elements.
pub(crate) fn row_bytes(dtype: DType, len: usize) -> usize {
    dtype.bytes(len).next_multiple_of(if dtype.is_quantized() { 16 } else { 1 })
}

/// The memory that a tensor takes on the device: a multiple of 16 bytes.
pub(crate) fn tensor_bytes(info: &TensorInfo) -> u64 {
    let row = row_bytes(info.dtype, info.shape.row_len());
    (info.shape.rows() as u64 * row as u64).max(1).next_multiple_of(16)
}

/// Turns whole rows of `len` elements from GGUF's layout into the device's, in parallel.
pub(crate) fn pack(dtype: DType, len: usize, gguf: &[u8], device: &mut [u8]) {
    if !dtype.is_quantized() {
        const COPY_BYTES: usize = 1 << 20;
        let tasks =
            device[..gguf.len()].par_chunks_mut(COPY_BYTES).zip(gguf.par_chunks(COPY_BYTES));
        return tasks.for_each(|(to, from)| to.copy_from_slice(from));
    }
    let format = Format::of(dtype);
    let (blocks, size) = (len / dtype.block_len(), row_bytes(dtype, len));
    let copies = Vec::from_iter(format.planes.iter().cloned().map(Direct::Copy));
    let sources = format.direct.as_ref().unwrap_or(&copies);
    let rows = TASK_BYTES.div_ceil(size);
    let tasks = device.par_chunks_mut(rows * size).zip(gguf.par_chunks(rows * dtype.bytes(len)));
    // A row is put together in cached memory, because `device` may be write-combined.
    tasks.for_each_init(
        || (vec![0; size], Vec::new()),
        |(row, shuffled), (to, mut from)| {
            if let (Some(shuffle), None) = (&format.shuffle, &format.direct) {
                from.clone_into(shuffled);
                shuffle.apply(shuffled);
                from = shuffled;
            }
            for (to, from) in to.chunks_mut(size).zip(from.chunks(dtype.bytes(len))) {
                let mut rest = &mut row[..];
                for (field, source) in format.planes.iter().zip(sources) {
                    let plane;
                    (plane, rest) = rest.split_at_mut(blocks * field.len());
                    source.fill(from.chunks_exact(dtype.block_bytes()), plane);
                }
                to.copy_from_slice(row);
            }
        },
    );
}

/// The inverse of [`pack`].
pub(crate) fn unpack(dtype: DType, len: usize, device: &[u8], gguf: &mut [u8]) {
    if !dtype.is_quantized() {
        return gguf.copy_from_slice(&device[..gguf.len()]);
    }
    let format = Format::of(dtype);
    let rows = gguf.chunks_mut(dtype.bytes(len)).zip(device.chunks(row_bytes(dtype, len)));
    for (row, mut rest) in rows {
        for field in &format.planes {
            for block in row.chunks_exact_mut(dtype.block_bytes()) {
                block[field.clone()].copy_from_slice(&rest[..field.len()]);
                rest = &rest[field.len()..];
            }
        }
    }
    if let Some(shuffle) = &format.shuffle {
        shuffle.inverse().apply(gguf);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quantized() -> impl Iterator<Item = DType> {
        DType::ALL.iter().copied().filter(|dtype| dtype.is_quantized())
    }

    #[test]
    fn the_planes_hold_every_bit_of_a_block_once() {
        for dtype in quantized() {
            let mut bits = planes::of(dtype).concat();
            bits.sort_unstable();
            assert_eq!(bits, planes::bytes(0..dtype.block_bytes()), "{dtype}");
        }
    }

    #[test]
    fn unpacking_restores_every_bit() {
        for dtype in quantized() {
            // More rows than one task takes.
            let info = TensorInfo::new("", dtype, [1101, 3 * dtype.block_len()]);
            let noise = |i: usize| ((i as u32).wrapping_mul(0x9e37_79b9) >> 13) as u8;
            let gguf: Vec<u8> = (0..info.bytes()).map(noise).collect();
            let mut device = vec![0; tensor_bytes(&info) as usize];
            pack(dtype, info.shape[1], &gguf, &mut device);
            let mut back = vec![0; gguf.len()];
            unpack(dtype, info.shape[1], &device, &mut back);
            assert!(back == gguf, "{dtype}");
        }
    }
}
