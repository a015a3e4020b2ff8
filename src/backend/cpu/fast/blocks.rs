//! Decoders of the common block formats into vectors. `dtype::blocks::unpack` describes each
//! layout, and decodes the other formats.

use std::mem::offset_of;

use super::simd::Simd;
use crate::dtype::DType;
use crate::dtype::blocks::{Chunk, FP4_LEVELS, half_power_of_two};

/// Whether a type has a decoder here.
pub(in crate::backend::cpu) fn is_read_in_place(dtype: DType) -> bool {
    use DType::{MXFP4, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0};
    matches!(dtype, Q4_0 | Q5_0 | Q8_0 | MXFP4 | Q4_K | Q5_K | Q6_K)
}

/// How many of the activations that multiply a type share a scale: its format's `GROUP`.
pub(in crate::backend::cpu) fn group_len(dtype: DType) -> usize {
    if dtype != DType::Q6_K && is_read_in_place(dtype) { 32 } else { 16 }
}

/// Decodes a span of a row, whose weights are `scale * quant + bias`. A row's last span may have
/// fewer than 8 chunks.
pub(super) trait Format {
    /// The bytes of a whole span.
    const BYTES: usize;
    /// Of a quant, which has a sign only if these are 8.
    const BITS: u32;
    /// How many weights share a scale and a bias: 16 or 32.
    const GROUP: usize;

    /// The scales and the biases of the groups `8 * eight..`, or zeros where there are none.
    fn scales<S: Simd>(simd: S, span: &[u8], eight: usize) -> [S::Floats; 2];
    fn quants<S: Simd>(simd: S, span: &[u8], chunk: usize) -> S::Bytes;
}

macro_rules! formats {
    ($($(#[$doc:meta])* $name:ident: $bytes:expr, $bits:literal, $group:literal;
        |$simd:ident, $span:ident, $eight:pat_param, $chunk:ident| $scales:block $quants:block)*) => {$(
        $(#[$doc])*
        pub(super) struct $name;

        impl Format for $name {
            const BYTES: usize = $bytes;
            const BITS: u32 = $bits;
            const GROUP: usize = $group;

            #[inline(always)]
            fn scales<S: Simd>($simd: S, $span: &[u8], $eight: usize) -> [S::Floats; 2] $scales

            #[inline(always)]
            fn quants<S: Simd>($simd: S, $span: &[u8], $chunk: usize) -> S::Bytes $quants
        }
    )*};
}

formats! {
    Q4_0: 8 * 18, 4, 32; |simd, span, _, c|
    { centered(simd, leading_halves(simd, span, 18), 8.0) }
    { simd.load_nibbles(at(span, 18 * c + 2)) }

    Q5_0: 8 * 22, 5, 32; |simd, span, _, c|
    { centered(simd, leading_halves(simd, span, 22), 16.0) }
    { simd.join(simd.load_nibbles(at(span, 22 * c + 6)), simd.load_bits(*at(span, 22 * c + 2))) }

    Q8_0: 8 * 34, 8, 32; |simd, span, _, c|
    { [leading_halves(simd, span, 34), simd.splat(0.0)] }
    { simd.load_bytes(at(span, 34 * c + 2)) }

    Mxfp4: 8 * 17, 5, 32; |simd, span, _, c|
    {
        let mut scales = [0.0; 8];
        for (scale, block) in scales.iter_mut().zip(span.chunks_exact(17)) {
            *scale = half_power_of_two(block[0]);
        }
        centered(simd, simd.load(&scales), 12.0)
    }
    { simd.look_up(RAISED_FP4_LEVELS, simd.load_nibbles(at(span, 17 * c + 1))) }

    Q4K: 144, 4, 32; |simd, span, _, c|
    { six_bit_scales(simd, span) }
    { simd.field(simd.load_bytes(at(span, 16 + c / 2 * 32)), c % 2 * 4, 15) }

    Q5K: 176, 5, 32; |simd, span, _, c|
    { six_bit_scales(simd, span) }
    {
        let low = simd.field(simd.load_bytes(at(span, 48 + c / 2 * 32)), c % 2 * 4, 15);
        simd.join(low, simd.field(simd.load_bytes(at(span, 16)), c, 1))
    }

    Q6K: 210, 6, 16; |simd, span, eight, c|
    {
        let scales = simd.load_i8(*at(span, 192 + 8 * eight));
        centered(simd, simd.mul(simd.splat_f16(*at(span, 208)), scales), 32.0)
    }
    {
        let low = simd.field(simd.load_bytes(at(span, c / 4 * 64 + c % 2 * 32)), c / 2 % 2 * 4, 15);
        simd.join(low, simd.field(simd.load_bytes(at(span, 128 + c / 4 * 32)), c % 4 * 2, 3))
    }

    /// [`Chunk`]s.
    Unpacked: 8 * size_of::<Chunk>(), 8, 16; |simd, span, eight, c|
    {
        let (mut scales, mut biases) = ([[0; 8]; 4], [[0; 8]; 4]);
        let chunks = span.chunks_exact(size_of::<Chunk>()).skip(4 * eight).take(4);
        for (i, chunk) in chunks.enumerate() {
            scales[i] = *at(chunk, offset_of!(Chunk, scale));
            biases[i] = *at(chunk, offset_of!(Chunk, bias));
        }
        [simd.load_f32(bytemuck::cast_ref(&scales)), simd.load_f32(bytemuck::cast_ref(&biases))]
    }
    { simd.load_bytes(at(span, size_of::<Chunk>() * c + offset_of!(Chunk, quants))) }
}

/// With 12 added, so that none is negative.
const RAISED_FP4_LEVELS: [u8; 16] = {
    let (mut levels, mut i) = ([0; 16], 0);
    while i < 16 {
        levels[i] = (FP4_LEVELS[i] + 12).cast_unsigned();
        i += 1;
    }
    levels
};

#[inline(always)]
fn at<const LEN: usize>(span: &[u8], start: usize) -> &[u8; LEN] {
    &span[start..].as_chunks().0[0]
}

/// The f16 at the start of each block of `size` bytes.
#[inline(always)]
fn leading_halves<S: Simd>(simd: S, span: &[u8], size: usize) -> S::Floats {
    let mut halves = [0; 8];
    for (half, block) in halves.iter_mut().zip(span.chunks_exact(size)) {
        *half = u16::from_le_bytes(*at(block, 0));
    }
    simd.load_f16(&bytemuck::cast(halves))
}

/// The scales and biases of quants for which `zero` stands for 0.
#[inline(always)]
fn centered<S: Simd>(simd: S, scales: S::Floats, zero: f32) -> [S::Floats; 2] {
    [scales, simd.mul(scales, simd.splat(-zero))]
}

/// The scales and biases of a Q4_K or Q5_K block, unpacked four to a word.
#[inline(always)]
fn six_bit_scales<S: Simd>(simd: S, block: &[u8]) -> [S::Floats; 2] {
    let word = |start| u32::from_le_bytes(*at(block, start));
    let eight = |first: u32, low: u32| -> [u8; 8] {
        let last = low & 0x0F0F_0F0F | first >> 2 & 0x3030_3030;
        (u64::from(first & 0x3F3F_3F3F) | u64::from(last) << 32).to_le_bytes()
    };
    let (d, minus_d_min) = (*at(block, 0), [block[2], block[3] ^ 0x80]);
    [
        simd.mul(simd.splat_f16(d), simd.load_i8(eight(word(4), word(12)))),
        simd.mul(simd.splat_f16(minus_d_min), simd.load_i8(eight(word(8), word(12) >> 4))),
    ]
}
