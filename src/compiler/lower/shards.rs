//! A tensor that is larger than a buffer lies in several, called its shards.
//!
//! No binding may cross from one shard into the next, so `split` cuts nodes at the borders. From the
//! plan on, each shard is a tensor of its own.

use std::ops::Range;

use smallvec::SmallVec;

use crate::dtype::{DType, Shape, TensorInfo, planar};
use crate::limits::Limits;

/// Borders fall on multiples of the strictest alignment that Vulkan allows a device.
const ALIGNMENT: u64 = 256;

/// Vulkan promises no more allocations than this.
const MAX_SHARDS: usize = 4096;

/// A run of a tensor's elements that lies in one buffer: usually all of them.
#[derive(Clone, Debug)]
pub(crate) struct Shard {
    /// The tensor's name and type, with the shape of this part.
    pub info: TensorInfo,
    /// Where it starts in the tensor, in the device's layout.
    pub start: u64,
    /// Its place in the tensor in GGUF's layout.
    pub gguf: Range<usize>,
}

impl Shard {
    pub fn bytes(&self) -> u64 {
        planar::tensor_bytes(&self.info)
    }
}

/// The elements, and the bytes, of the smallest piece of a tensor that has an address.
pub(super) fn unit(dtype: DType, shape: &Shape) -> (usize, usize) {
    let len = if dtype.is_quantized() { shape.row_len().max(dtype.block_len()) } else { 1 };
    (len, planar::row_bytes(dtype, len))
}

/// No border comes before this byte of any tensor.
pub(super) fn least_shard_bytes(limits: &Limits) -> u64 {
    limits.max_buffer_bytes / ALIGNMENT * ALIGNMENT / 2
}

/// The elements in each shard but the last, if the tensor takes several. Borders fall between the
/// slices of as outer an axis as possible, where every op can be cut.
pub(super) fn shard_len(dtype: DType, shape: &Shape, limits: &Limits) -> Option<usize> {
    let (unit_len, unit_bytes) = unit(dtype, shape);
    let bytes = |len: usize| (len / unit_len) as u64 * unit_bytes as u64;
    let capacity = limits.max_buffer_bytes / ALIGNMENT * ALIGNMENT;
    if bytes(shape.elements()) <= capacity {
        return None;
    }
    let slices = (1..=shape.len()).map(|axis| shape[axis..].iter().product::<usize>());
    let steps = slices.filter(|&len| len >= unit_len).map(|len| {
        len.saturating_mul(1 << ALIGNMENT.ilog2().saturating_sub(bytes(len).trailing_zeros()))
    });
    let step = steps.filter(|&len| len < shape.elements()).find(|&len| bytes(len) <= capacity)?;
    let len = (capacity / bytes(step)) as usize * step;
    (shape.elements().div_ceil(len) <= MAX_SHARDS).then_some(len)
}

/// A tensor's shards. If it cannot be divided, the only one may be too large.
pub(crate) fn shards(info: &TensorInfo, limits: &Limits) -> SmallVec<[Shard; 1]> {
    let TensorInfo { name, dtype, shape } = info;
    let Some(len) = shard_len(*dtype, shape, limits) else {
        return [Shard { info: info.clone(), start: 0, gguf: 0..info.bytes() }].into();
    };
    let (unit_len, unit_bytes) = unit(*dtype, shape);
    let shard = |first: usize| {
        let end = shape.elements().min(first + len);
        Shard {
            info: TensorInfo::new(name, *dtype, [(end - first) / unit_len, unit_len]),
            start: (first / unit_len) as u64 * unit_bytes as u64,
            gguf: dtype.bytes(first)..dtype.bytes(end),
        }
    };
    (0..shape.elements()).step_by(len).map(shard).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn shards_tile_their_tensor_and_fit_in_buffers(
            dtype in prop::sample::select(&[DType::F32, DType::F16, DType::Q4_0, DType::Q8_0][..]),
            shape in [1..40_usize, 1..40, 1..9],
            max_buffer_bytes in 4096..100_000_u64,
        ) {
            let len = if dtype.is_quantized() { 32 } else { 33 } * shape[2];
            let info = TensorInfo::new("t", dtype, [shape[0], shape[1], len]);
            let limits = Limits { max_buffer_bytes: 2 * max_buffer_bytes, ..Limits::default() };
            let (mut device_end, mut gguf_end) = (0, 0);
            for shard in shards(&info, &limits) {
                prop_assert_eq!((shard.start, shard.gguf.start), (device_end, gguf_end));
                prop_assert!(shard.start % 256 == 0 && shard.bytes() <= limits.max_buffer_bytes);
                prop_assert!(shard.start == 0 || shard.start >= least_shard_bytes(&limits));
                (device_end, gguf_end) = (device_end + shard.bytes(), shard.gguf.end);
            }
            prop_assert_eq!((device_end, gguf_end), (planar::tensor_bytes(&info), info.bytes()));
        }
    }
}
