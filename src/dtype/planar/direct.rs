//! Planes that a few operations on whole words make of a block. They are those of the common types,
//! and several times as fast as a shuffle, which matters where experts are streamed.

use std::ops::Range;

use super::planes::{self, Bits};
use crate::dtype::blocks::packing;

/// A plane, by the bytes of a block that it is made of.
pub(super) enum Direct {
    Copy(Range<usize>),
    /// 256 fields of 4 bits, in runs of `stride` bytes.
    Nibbles {
        start: usize,
        stride: usize,
    },
    /// 256 fields of 2 bits, in runs of 32 bytes.
    Pairs {
        start: usize,
    },
}

impl Direct {
    pub fn of(plane: &Bits) -> Option<Self> {
        let start = plane[0] / 8;
        let bytes = start..start + plane.len() / 8;
        let is_packed = |bits, stride| *plane == planes::quants(start, 256, packing(bits, stride));
        if *plane == planes::bytes(bytes.clone()) {
            return Some(Self::Copy(bytes));
        }
        let stride = [32, 64].into_iter().find(|&stride| is_packed(4, stride));
        let nibbles = stride.map(|stride| Self::Nibbles { start, stride });
        nibbles.or(is_packed(2, 32).then_some(Self::Pairs { start }))
    }

    /// Fills a plane from each of the blocks.
    pub fn fill<'a>(&self, blocks: impl Iterator<Item = &'a [u8]>, plane: &mut [u8]) {
        match *self {
            // With a constant length, the short fields are single moves rather than calls of memcpy.
            Self::Copy(Range { start, end }) => match end - start {
                1 => each::<1>(blocks, start, plane, |from, to| *to = *from),
                2 => each::<2>(blocks, start, plane, |from, to| *to = *from),
                4 => each::<4>(blocks, start, plane, |from, to| *to = *from),
                16 => each::<16>(blocks, start, plane, |from, to| *to = *from),
                len => (plane.chunks_exact_mut(len).zip(blocks))
                    .for_each(|(to, block)| to.copy_from_slice(&block[start..end])),
            },
            Self::Nibbles { start, stride: 32 } => each(blocks, start, plane, nibbles::<32>),
            Self::Nibbles { start, .. } => each(blocks, start, plane, nibbles::<64>),
            Self::Pairs { start } => each(blocks, start, plane, pairs),
        }
    }
}

fn each<'a, const LEN: usize>(
    blocks: impl Iterator<Item = &'a [u8]>,
    start: usize,
    plane: &mut [u8],
    convert: impl Fn(&[u8; LEN], &mut [u8; LEN]),
) {
    for (to, block) in plane.as_chunks_mut().0.iter_mut().zip(blocks) {
        convert(&block[start..].as_chunks().0[0], to);
    }
}

/// 32 bytes hold the low or the high nibbles of two chunks. Each chunk gets 16 bytes of its own.
fn nibbles<const STRIDE: usize>(from: &[u8; 128], to: &mut [u8; 128]) {
    let (to, per_run) = (to.as_chunks_mut::<16>().0, STRIDE / 32);
    for (at, bytes) in from.as_chunks::<32>().0.iter().enumerate() {
        let low = at / per_run * 2 * per_run + at % per_run;
        to[low] = std::array::from_fn(|i| bytes[i] & 15 | bytes[16 + i] << 4);
        to[low + per_run] = std::array::from_fn(|i| bytes[i] >> 4 | bytes[16 + i] & 0xF0);
    }
}

/// Four words hold half of each of four chunks. Transposing their fields gives each half a word.
fn pairs(from: &[u8; 64], to: &mut [u8; 64]) {
    let (mut words, mut out) = (bytemuck::cast::<_, [[u32; 4]; 4]>(*from), [0_u32; 16]);
    for (at, words) in words.iter_mut().enumerate() {
        for (a, b, shift, mask) in
            [(0, 1, 2, 0x33), (2, 3, 2, 0x33), (0, 2, 4, 0x0F), (1, 3, 4, 0x0F)]
        {
            let moved = (words[a] >> shift ^ words[b]) & (mask * 0x0101_0101);
            (words[a], words[b]) = (words[a] ^ moved << shift, words[b] ^ moved);
        }
        (0..4).for_each(|chunk| out[at / 2 * 8 + 2 * chunk + at % 2] = words[chunk]);
    }
    *to = bytemuck::cast(out);
}
