//! Kernels for the common block formats, whose quants multiply activations rounded to 8 bits.
//!
//! `dtype::blocks::unpack` describes each layout.

use bytemuck::Zeroable;

use super::panel::{Dots, Multiply, PREFETCH_BYTES};
use super::simd::{Job, Simd};
use crate::dtype::DType;

/// 32 activations, each `scale` times a signed byte.
#[derive(Clone, Copy, Zeroable)]
pub(in crate::backend::cpu) struct Rounded {
    quants: [u8; 32],
    scale: f32,
    /// An eighth of their sum: each lane's share of what a bias multiplies.
    share: f32,
}

/// A NaN or an infinity makes the scale so, and with it every product.
pub(in crate::backend::cpu) fn round(values: &[f32; 32]) -> Rounded {
    // Adding this leaves the nearest integer in the lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    let peak = f32::from_bits(values.iter().fold(0, |peak, x| x.abs().to_bits().max(peak)));
    let inverse = (127.0 / peak).min(f32::MAX);
    let quants = values.map(|x| (x * inverse + ROUNDER).to_bits() as u8);
    let sum: i32 = quants.iter().map(|quant| i32::from(quant.cast_signed())).sum();
    let scale = peak / 127.0;
    Rounded { quants, scale, share: scale * (sum as f32 / 8.0) }
}

/// The dot products of one row with several inputs, in progress.
struct Sums<'a, S: Simd, const INPUTS: usize> {
    simd: S,
    lanes: [S::Floats; INPUTS],
    /// The part of each input that the current block multiplies.
    inputs: [&'a [Rounded]; INPUTS],
}

impl<S: Simd, const INPUTS: usize> Sums<'_, S, INPUTS> {
    /// Adds the block's 32 weights number `chunk`, which are `scale * quants`.
    #[inline(always)]
    fn add(&mut self, chunk: usize, quants: S::Bytes, scale: S::Floats) {
        let simd = self.simd;
        for i in 0..INPUTS {
            let x = &self.inputs[i][chunk];
            let dot = simd.dot(quants, simd.load_bytes(&x.quants));
            self.lanes[i] = simd.mul_add(dot, simd.mul(scale, simd.splat(x.scale)), self.lanes[i]);
        }
    }

    /// Likewise for `scale * quants + bias`, where no quant is negative.
    #[inline(always)]
    fn add_biased(&mut self, chunk: usize, quants: S::Bytes, scale: S::Floats, bias: S::Floats) {
        let simd = self.simd;
        for i in 0..INPUTS {
            let x = &self.inputs[i][chunk];
            let dot = simd.dot_unsigned(quants, simd.load_bytes(&x.quants));
            let scaled = simd.mul(dot, simd.mul(scale, simd.splat(x.scale)));
            let term = simd.mul_add(bias, simd.splat(x.share), scaled);
            self.lanes[i] = simd.add(self.lanes[i], term);
        }
    }
}

trait Format {
    const DTYPE: DType;

    fn add_block<S: Simd, const INPUTS: usize>(block: &[u8], sums: &mut Sums<'_, S, INPUTS>);
}

impl Job for Multiply<'_, '_, Rounded> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        match self.panel.dtype {
            DType::Q4_0 => self.by::<S, Q4_0>(simd),
            DType::Q5_0 => self.by::<S, Q5_0>(simd),
            DType::Q8_0 => self.by::<S, Q8_0>(simd),
            DType::Q4_K => self.by::<S, Q4K>(simd),
            DType::Q5_K => self.by::<S, Q5K>(simd),
            DType::Q6_K => self.by::<S, Q6K>(simd),
            other => unreachable!("{other} has no integer kernel"),
        }
    }
}

#[expect(clippy::needless_range_loop, reason = "these loops unroll into registers")]
impl<F: Format> Dots<Rounded> for F {
    #[inline(always)]
    fn dots<S: Simd, const ROWS: usize, const INPUTS: usize>(
        simd: S,
        rows: [&[u8]; ROWS],
        inputs: [&[Rounded]; INPUTS],
    ) -> [[f32; INPUTS]; ROWS] {
        let (size, chunks) = (F::DTYPE.block_bytes(), F::DTYPE.block_len() / 32);
        let len = inputs[0].len();
        let mut dots = [[0.0; INPUTS]; ROWS];
        for (dots, row) in dots.iter_mut().zip(rows) {
            let mut sums = Sums { simd, lanes: [simd.splat(0.0); INPUTS], inputs };
            for (number, block) in row[..len / chunks * size].chunks_exact(size).enumerate() {
                for line in 0..size.div_ceil(64) {
                    simd.prefetch(block, PREFETCH_BYTES + 64 * line);
                }
                for i in 0..INPUTS {
                    sums.inputs[i] = &inputs[i][..len][number * chunks..][..chunks];
                }
                F::add_block(block, &mut sums);
            }
            for i in 0..INPUTS {
                dots[i] = simd.sum(sums.lanes[i]);
            }
        }
        dots
    }
}

#[inline(always)]
fn at<const LEN: usize>(block: &[u8], start: usize) -> &[u8; LEN] {
    &block[start..].as_chunks().0[0]
}

macro_rules! formats {
    ($($name:ident = $dtype:ident, |$simd:ident, $block:ident, $sums:ident| $body:block)*) => {$(
        struct $name;

        impl Format for $name {
            const DTYPE: DType = DType::$dtype;

            #[inline(always)]
            fn add_block<S: Simd, const N: usize>($block: &[u8], $sums: &mut Sums<'_, S, N>) {
                let $simd = $sums.simd;
                $body
            }
        }
    )*};
}

formats! {
    Q4_0 = Q4_0, |simd, block, sums| {
        let quants = simd.minus(simd.load_nibbles(at(block, 2)), 8);
        sums.add(0, quants, simd.splat_f16(*at(block, 0)));
    }
    Q5_0 = Q5_0, |simd, block, sums| {
        let fields = simd.join(simd.load_nibbles(at(block, 6)), simd.load_bits(*at(block, 2)));
        sums.add(0, simd.minus(fields, 16), simd.splat_f16(*at(block, 0)));
    }
    Q8_0 = Q8_0, |simd, block, sums| {
        sums.add(0, simd.load_bytes(at(block, 2)), simd.splat_f16(*at(block, 0)));
    }
    Q4K = Q4_K, |simd, block, sums| {
        let (scales, biases) = six_bit_scales(simd, block);
        for c in 0..8 {
            let quants = simd.field(simd.load_bytes(at(block, 16 + c / 2 * 32)), c % 2 * 4, 15);
            sums.add_biased(c, quants, simd.splat(scales[c]), simd.splat(biases[c]));
        }
    }
    Q5K = Q5_K, |simd, block, sums| {
        let (scales, biases) = six_bit_scales(simd, block);
        for c in 0..8 {
            let low = simd.field(simd.load_bytes(at(block, 48 + c / 2 * 32)), c % 2 * 4, 15);
            let quants = simd.join(low, simd.field(simd.load_bytes(at(block, 16)), c, 1));
            sums.add_biased(c, quants, simd.splat(scales[c]), simd.splat(biases[c]));
        }
    }
    Q6K = Q6_K, |simd, block, sums| {
        let d = simd.splat_f16(*at(block, 208));
        for half in 0..2 {
            let scales = simd.lanes(simd.mul(d, simd.load_i8(*at(block, 192 + 8 * half))));
            let high = simd.load_bytes(at(block, 128 + 32 * half));
            for c in 0..4 {
                let low = simd.load_bytes(at(block, 64 * half + c % 2 * 32));
                let fields = simd.join(simd.field(low, c / 2 * 4, 15), simd.field(high, 2 * c, 3));
                let scale = simd.halves(simd.splat(scales[2 * c]), simd.splat(scales[2 * c + 1]));
                sums.add(4 * half + c, simd.minus(fields, 32), scale);
            }
        }
    }
}

/// The scales and biases of a Q4_K or Q5_K block, unpacked four to a word.
#[inline(always)]
fn six_bit_scales<S: Simd>(simd: S, block: &[u8]) -> ([f32; 8], [f32; 8]) {
    let word = |start| u32::from_le_bytes(*at(block, start));
    let eight = |first: u32, low: u32| -> [u8; 8] {
        let last = low & 0x0F0F_0F0F | first >> 2 & 0x3030_3030;
        (u64::from(first & 0x3F3F_3F3F) | u64::from(last) << 32).to_le_bytes()
    };
    let (d, minus_d_min) = (*at(block, 0), [block[2], block[3] ^ 0x80]);
    let scales = simd.mul(simd.splat_f16(d), simd.load_i8(eight(word(4), word(12))));
    let biases = simd.mul(simd.splat_f16(minus_d_min), simd.load_i8(eight(word(8), word(12) >> 4)));
    (simd.lanes(scales), simd.lanes(biases))
}
