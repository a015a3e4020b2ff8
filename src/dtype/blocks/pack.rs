//! Numbers to blocks. The layouts are described in `unpack`.

use std::array::from_fn;

use half::f16;

use super::codebooks::IQ4;
use super::fit::{self, peak, reciprocal};
use super::unpack::{Packing, packing};

/// Stores the bits of each field from `from_bit` upwards, as many as the packing holds.
fn put_fields(bytes: &mut [u8], packing: Packing, fields: &[u8], from_bit: u32) {
    for (index, field) in fields.iter().enumerate() {
        let (byte, shift) = packing.locate(index);
        bytes[byte] |= (field >> from_bit & packing.mask()) << shift;
    }
}

fn put_five_bits(bytes: &mut [u8], fields: &[u8; 32]) {
    put_fields(bytes, packing(1, 1), fields, 4);
    put_fields(&mut bytes[4..], packing(4, 16), fields, 0);
}

/// A block of zeros that begins with these f16 values.
fn starting_with<const BYTES: usize>(scales: &[f32]) -> [u8; BYTES] {
    let mut block = [0; BYTES];
    for (bytes, &scale) in block.as_chunks_mut().0.iter_mut().zip(scales) {
        *bytes = f16::from_f32(scale).to_le_bytes();
    }
    block
}

// The linear 32-element formats round exactly as ggml does, so that a quantized cache holds the same
// bytes everywhere.

/// Maps the value of the largest magnitude to `-zero`, the longer end of the range.
fn round_symmetric(values: &[f32; 32], zero: u8) -> (f32, [u8; 32]) {
    let d = peak(values) / -f32::from(zero);
    let (inverse, offset) = (reciprocal(d), f32::from(zero) + 0.5);
    (d, values.map(|value| ((value * inverse + offset) as u8).min(2 * zero - 1)))
}

/// Maps the smallest value to 0 and the largest to `top`. Returns the scale and the bias too.
fn round_affine(values: &[f32; 32], top: u8) -> ([f32; 2], [u8; 32]) {
    let (min, max) = fit::range(values);
    let d = (max - min) / f32::from(top);
    let inverse = reciprocal(d);
    ([d, min], values.map(|value| (((value - min) * inverse + 0.5) as u8).min(top)))
}

pub(super) fn q4_0(values: &[f32; 32]) -> [u8; 18] {
    let (d, fields) = round_symmetric(values, 8);
    let mut block = starting_with(&[d]);
    put_fields(&mut block[2..], packing(4, 16), &fields, 0);
    block
}

pub(super) fn q4_1(values: &[f32; 32]) -> [u8; 20] {
    let (scales, fields) = round_affine(values, 15);
    let mut block = starting_with(&scales);
    put_fields(&mut block[4..], packing(4, 16), &fields, 0);
    block
}

pub(super) fn q5_0(values: &[f32; 32]) -> [u8; 22] {
    let (d, fields) = round_symmetric(values, 16);
    let mut block = starting_with(&[d]);
    put_five_bits(&mut block[2..], &fields);
    block
}

pub(super) fn q5_1(values: &[f32; 32]) -> [u8; 24] {
    let (scales, fields) = round_affine(values, 31);
    let mut block = starting_with(&scales);
    put_five_bits(&mut block[4..], &fields);
    block
}

pub(super) fn q8_0(values: &[f32; 32]) -> [u8; 34] {
    let d = peak(values).abs() / 127.0;
    let inverse = reciprocal(d);
    let mut block = starting_with(&[d]);
    block[2..].copy_from_slice(&values.map(|value| (value * inverse).round() as i8 as u8));
    block
}

/// Maps the value of the largest magnitude to the lowest level, and the others to the nearest.
pub(super) fn iq4_nl(values: &[f32; 32]) -> [u8; 18] {
    let d = peak(values) / f32::from(IQ4[0]);
    let field = |value: f32| {
        let borders = IQ4.windows(2).map(|pair| f32::from(pair[0]) + f32::from(pair[1]));
        borders.filter(|&border| value * reciprocal(d) * 2.0 >= border).count() as u8
    };
    let fields = values.map(field);
    // The scale is fitted to the chosen levels by least squares, in which large values count more.
    let (mut overlap, mut square) = (0.0, 0.0);
    for (value, field) in values.iter().zip(fields) {
        let scaled = value * reciprocal(d);
        let weighted = scaled * f32::from(IQ4[usize::from(field)]);
        (overlap, square) = (overlap + weighted * (scaled * scaled), square + weighted * weighted);
    }
    let mut block = starting_with(&[if square > 0.0 { d * (overlap / square) } else { d }]);
    put_fields(&mut block[2..], packing(4, 16), &fields, 0);
    block
}

/// A Q4_K or Q5_K block with its scales filled in.
fn starting_with_six_bit_scales<const BYTES: usize>(fitted: &fit::Affine) -> [u8; BYTES] {
    let mut block = starting_with(&[fitted.d, fitted.d_min]);
    let (scales, mins) = (fitted.scales, fitted.mins);
    let packed: [[u8; 4]; 3] = [
        from_fn(|c| scales[c] | (scales[c + 4] >> 4) << 6),
        from_fn(|c| mins[c] | (mins[c + 4] >> 4) << 6),
        from_fn(|c| scales[c + 4] & 15 | mins[c + 4] << 4),
    ];
    block[4..16].copy_from_slice(packed.as_flattened());
    block
}

pub(super) fn q4_k(values: &[f32; 256]) -> [u8; 144] {
    let fitted = fit::affine(values, 15.0);
    let mut block = starting_with_six_bit_scales(&fitted);
    put_fields(&mut block[16..], packing(4, 32), fitted.fields.as_flattened(), 0);
    block
}

pub(super) fn q5_k(values: &[f32; 256]) -> [u8; 176] {
    let fitted = fit::affine(values, 31.0);
    let mut block = starting_with_six_bit_scales(&fitted);
    put_fields(&mut block[16..], packing(1, 32), fitted.fields.as_flattened(), 4);
    put_fields(&mut block[48..], packing(4, 32), fitted.fields.as_flattened(), 0);
    block
}

pub(super) fn q6_k(values: &[f32; 256]) -> [u8; 210] {
    let fitted = fit::symmetric(values, 32.0);
    let mut block = [0; 210];
    put_fields(&mut block, packing(4, 64), fitted.fields.as_flattened(), 0);
    put_fields(&mut block[128..], packing(2, 32), fitted.fields.as_flattened(), 4);
    block[192..208].copy_from_slice(&fitted.scales.map(|scale| scale as u8));
    block[208..].copy_from_slice(&f16::from_f32(fitted.d).to_le_bytes());
    block
}
