//! Activations rounded to 8 bits.

use bytemuck::Zeroable;

use super::simd::{Job, Wide};

/// The kernels go along a row this many elements at a time, in 8 chunks of 32.
pub(in crate::backend::cpu) const SPAN: usize = 256;

/// A span of activations, in groups of 16 or 32 that share a scale. Past the row's end it is zero.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub(in crate::backend::cpu) struct Rounded {
    /// Signed.
    pub(super) quants: [[u8; 32]; 8],
    pub(super) scales: [[f32; 8]; 2],
    /// The sum of each group's rounded values, which the weights' bias multiplies.
    pub(super) sums: [[f32; 8]; 2],
}

pub(super) struct Round<'a> {
    pub values: &'a [f32],
    pub group_len: usize,
    pub out: &'a mut [Rounded],
}

impl Job for Round<'_> {
    #[inline(always)]
    fn run<W: Wide>(self, _: W) {
        for (values, out) in self.values.chunks(SPAN).zip(self.out) {
            if self.group_len == 16 { round::<16>(values, out) } else { round::<32>(values, out) }
        }
    }
}

/// A NaN or an infinity makes the scale so, and with it every product.
#[inline(always)]
fn round<const LEN: usize>(values: &[f32], out: &mut Rounded) {
    // Adding this leaves the nearest integer in the lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    for (group, values) in values.as_chunks::<LEN>().0.iter().enumerate() {
        let (mut peak, mut sum) = (0, 0);
        for x in values {
            peak = x.abs().to_bits().max(peak);
        }
        let (scale, inverse) = (f32::from_bits(peak) / 127.0, 127.0 / f32::from_bits(peak));
        let quants = &mut out.quants.as_flattened_mut()[group * LEN..][..LEN];
        for i in 0..LEN {
            quants[i] = (values[i] * inverse.min(f32::MAX) + ROUNDER).to_bits() as u8;
            sum += i32::from(quants[i].cast_signed());
        }
        out.scales.as_flattened_mut()[group] = scale;
        out.sums.as_flattened_mut()[group] = scale * sum as f32;
    }
}
