//! The layout of every quantized type, as a function from a block to its chunks.
//!
//! Each function's comment lists the block's fields with their sizes in bytes. `d` is an f16
//! scale for the whole block. `c` counts chunks in a block, and `i` elements in a chunk.

use std::array::from_fn;

use half::f16;

use super::chunk::Chunk;
use super::codebooks;
use crate::dtype::types::DType;

/// Turns whole blocks of a quantized type into one chunk for every 32 elements.
pub(crate) fn unpack(dtype: DType, blocks: &[u8], out: &mut [Chunk]) {
    #[inline(always)]
    fn each<const BYTES: usize, const CHUNKS: usize>(
        blocks: &[u8],
        out: &mut [Chunk],
        layout: impl Fn(&[u8; BYTES]) -> [Chunk; CHUNKS],
    ) {
        for (chunks, block) in out.as_chunks_mut().0.iter_mut().zip(blocks.as_chunks().0) {
            *chunks = layout(block);
        }
    }

    assert_eq!(blocks.len() * dtype.block_len(), out.len() * Chunk::LEN * dtype.block_bytes());
    match dtype {
        DType::Q1_0 => each(blocks, out, q1_0),
        DType::Q2_0 => each(blocks, out, q2_0),
        DType::Q4_0 => each(blocks, out, q4_0),
        DType::Q4_1 => each(blocks, out, q4_1),
        DType::Q5_0 => each(blocks, out, q5_0),
        DType::Q5_1 => each(blocks, out, q5_1),
        DType::Q8_0 => each(blocks, out, q8_0),
        DType::Q2_K => each(blocks, out, q2_k),
        DType::Q3_K => each(blocks, out, q3_k),
        DType::Q4_K => each(blocks, out, q4_k),
        DType::Q5_K => each(blocks, out, q5_k),
        DType::Q6_K => each(blocks, out, q6_k),
        DType::IQ1_S => each(blocks, out, iq1_s),
        DType::IQ1_M => each(blocks, out, iq1_m),
        DType::IQ2_XXS => each(blocks, out, iq2_xxs),
        DType::IQ2_XS => each(blocks, out, iq2_xs),
        DType::IQ2_S => each(blocks, out, iq2_s),
        DType::IQ3_XXS => each(blocks, out, iq3_xxs),
        DType::IQ3_S => each(blocks, out, iq3_s),
        DType::IQ4_NL => each(blocks, out, iq4_nl),
        DType::IQ4_XS => each(blocks, out, iq4_xs),
        DType::TQ1_0 => each(blocks, out, tq1_0),
        DType::TQ2_0 => each(blocks, out, tq2_0),
        DType::MXFP4 => each(blocks, out, mxfp4),
        DType::NVFP4 => each(blocks, out, nvfp4),
        DType::F32 | DType::F16 | DType::BF16 | DType::F64 => panic!("{dtype} has no blocks"),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 | DType::U8 | DType::Bool => {
            panic!("{dtype} has no blocks")
        }
    }
}

/// A way to pack fields of `bits` bits into bytes, and the only one that the formats use.
///
/// Bytes come in runs of `stride`. Consecutive fields fill the lowest bits of each byte of a
/// run, then the next bits of each, and so on. A stride of 1 is plain little-endian packing.
#[derive(Clone, Copy)]
pub(crate) struct Packing {
    pub(crate) bits: usize,
    stride: usize,
}

pub(crate) const fn packing(bits: usize, stride: usize) -> Packing {
    Packing { bits, stride }
}

impl Packing {
    /// The byte that holds a field, and the field's shift in it.
    #[inline(always)]
    pub(crate) fn locate(self, index: usize) -> (usize, usize) {
        let (layer, layers) = (index / self.stride, 8 / self.bits);
        (layer / layers * self.stride + index % self.stride, layer % layers * self.bits)
    }

    #[inline(always)]
    pub(super) fn mask(self) -> u8 {
        (1 << self.bits) - 1
    }

    #[inline(always)]
    fn field(self, bytes: &[u8], index: usize) -> u8 {
        let (byte, shift) = self.locate(index);
        bytes[byte] >> shift & self.mask()
    }

    /// The 32 fields of chunk `c`. It goes a run at a time, so that the compiler can vectorize it.
    #[inline(always)]
    fn chunk(self, bytes: &[u8], c: usize) -> [u8; 32] {
        let mut fields = [0; 32];
        let len = self.stride.min(32);
        for (run, fields) in fields.chunks_exact_mut(len).enumerate() {
            let (start, shift) = self.locate(32 * c + len * run);
            for (field, byte) in fields.iter_mut().zip(&bytes[start..start + len]) {
                *field = byte >> shift & self.mask();
            }
        }
        fields
    }
}

#[inline(always)]
fn u16_at(block: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([block[at], block[at + 1]])
}

#[inline(always)]
fn u32_at(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([block[at], block[at + 1], block[at + 2], block[at + 3]])
}

#[inline(always)]
fn f16_at(block: &[u8], at: usize) -> f32 {
    f16::from_bits(u16_at(block, at)).to_f32()
}

/// Puts `high` above the `shift` bits of `low`.
#[inline(always)]
fn join(low: [u8; 32], high: [u8; 32], shift: u32) -> [u8; 32] {
    from_fn(|i| low[i] | high[i] << shift)
}

#[inline(always)]
fn minus(fields: [u8; 32], zero: i8) -> [i8; 32] {
    from_fn(|i| (fields[i] as i8).wrapping_sub(zero))
}

#[inline(always)]
fn look_up(fields: [u8; 32], levels: &[i8; 16]) -> [i8; 32] {
    from_fn(|i| levels[usize::from(fields[i] & 15)])
}

#[inline(always)]
fn scaled(quants: [i8; 32], scale: [f32; 2]) -> Chunk {
    Chunk { quants, scale, bias: [-0.0; 2] }
}

#[inline(always)]
fn affine(fields: [u8; 32], scale: [f32; 2], bias: [f32; 2]) -> Chunk {
    Chunk { quants: minus(fields, 0), scale, bias }
}

// One scale for the whole block.

/// `d` 2, signs 16.
fn q1_0(block: &[u8; 18]) -> [Chunk; 4] {
    let quants = |c| packing(1, 1).chunk(&block[2..], c).map(|bit| 2 * bit as i8 - 1);
    from_fn(|c| scaled(quants(c), [f16_at(block, 0); 2]))
}

/// `d` 2, quants 16.
fn q2_0(block: &[u8; 18]) -> [Chunk; 2] {
    from_fn(|c| scaled(minus(packing(2, 1).chunk(&block[2..], c), 1), [f16_at(block, 0); 2]))
}

/// `d` 2, quants 16.
fn q4_0(block: &[u8; 18]) -> [Chunk; 1] {
    [scaled(minus(packing(4, 16).chunk(&block[2..], 0), 8), [f16_at(block, 0); 2])]
}

/// `d` 2, bias 2, quants 16.
fn q4_1(block: &[u8; 20]) -> [Chunk; 1] {
    [affine(packing(4, 16).chunk(&block[4..], 0), [f16_at(block, 0); 2], [f16_at(block, 2); 2])]
}

/// High bits 4, low bits 16.
#[inline(always)]
fn five_bits(bytes: &[u8]) -> [u8; 32] {
    let high = u32_at(bytes, 0);
    join(packing(4, 16).chunk(&bytes[4..], 0), from_fn(|i| u8::from(high & 1 << i != 0)), 4)
}

/// `d` 2, quants 20.
fn q5_0(block: &[u8; 22]) -> [Chunk; 1] {
    [scaled(minus(five_bits(&block[2..]), 16), [f16_at(block, 0); 2])]
}

/// `d` 2, bias 2, quants 20.
fn q5_1(block: &[u8; 24]) -> [Chunk; 1] {
    [affine(five_bits(&block[4..]), [f16_at(block, 0); 2], [f16_at(block, 2); 2])]
}

/// `d` 2, quants 32.
fn q8_0(block: &[u8; 34]) -> [Chunk; 1] {
    [scaled(from_fn(|i| block[2 + i] as i8), [f16_at(block, 0); 2])]
}

/// Runs of 32, 16 and 4 bytes, `d` 2. A byte is a fraction of 256 whose base-3 digits are quants.
fn tq1_0(block: &[u8; 54]) -> [Chunk; 8] {
    let quant = |index: usize| {
        let (byte, digit) = match index {
            0..160 => (index % 32, index / 32),
            160..240 => (32 + index % 16, (index - 160) / 16),
            _ => (48 + index % 4, (index - 240) / 4),
        };
        let fraction = block[byte].wrapping_mul([1, 3, 9, 27, 81][digit]);
        ((u16::from(fraction) * 3) >> 8) as i8 - 1
    };
    from_fn(|c| scaled(from_fn(|i| quant(32 * c + i)), [f16_at(block, 52); 2]))
}

/// Quants 64, `d` 2.
fn tq2_0(block: &[u8; 66]) -> [Chunk; 8] {
    from_fn(|c| scaled(minus(packing(2, 32).chunk(block, c), 1), [f16_at(block, 64); 2]))
}

// K-quants: each group of 16 or 32 elements multiplies `d` by a small integer of its own.

/// A scale and a minimum for each group 16, quants 64, `d` 2, the minimums' `d` 2.
fn q2_k(block: &[u8; 84]) -> [Chunk; 8] {
    let (d, d_min) = (f16_at(block, 80), f16_at(block, 82));
    from_fn(|c| {
        let groups = [block[2 * c], block[2 * c + 1]];
        let scale = groups.map(|group| d * f32::from(group & 15));
        let bias = groups.map(|group| -d_min * f32::from(group >> 4));
        affine(packing(2, 32).chunk(&block[16..], c), scale, bias)
    })
}

/// High bits 32, low bits 64, the scales' low bits 8 and high bits 4, `d` 2.
fn q3_k(block: &[u8; 110]) -> [Chunk; 8] {
    let scale = |group| {
        let low = packing(4, 8).field(&block[96..], group);
        let high = packing(2, 4).field(&block[104..], group);
        f16_at(block, 108) * f32::from((low | high << 4) as i8 - 32)
    };
    from_fn(|c| {
        let fields = join(packing(2, 32).chunk(&block[32..], c), packing(1, 32).chunk(block, c), 2);
        scaled(minus(fields, 4), [scale(2 * c), scale(2 * c + 1)])
    })
}

/// How Q4_K and Q5_K begin: `d` 2, the minimums' `d` 2, 6-bit scales and minimums 12. The last
/// four of each keep their high bits in the bytes of the first four.
#[inline(always)]
fn with_six_bit_scales(block: &[u8], fields: impl Fn(usize) -> [u8; 32]) -> [Chunk; 8] {
    let (d, d_min) = (f16_at(block, 0), f16_at(block, 2));
    let (scales, mins, low) = (&block[4..8], &block[8..12], &block[12..16]);
    from_fn(|c| {
        let (scale, min) = match c.checked_sub(4) {
            None => (scales[c] & 63, mins[c] & 63),
            Some(c) => (low[c] & 15 | (scales[c] >> 6) << 4, low[c] >> 4 | (mins[c] >> 6) << 4),
        };
        affine(fields(c), [d * f32::from(scale); 2], [-d_min * f32::from(min); 2])
    })
}

/// Scales 16, quants 128.
fn q4_k(block: &[u8; 144]) -> [Chunk; 8] {
    with_six_bit_scales(block, |c| packing(4, 32).chunk(&block[16..], c))
}

/// Scales 16, high bits 32, low bits 128.
fn q5_k(block: &[u8; 176]) -> [Chunk; 8] {
    with_six_bit_scales(block, |c| {
        join(packing(4, 32).chunk(&block[48..], c), packing(1, 32).chunk(&block[16..], c), 4)
    })
}

/// Low bits 128, high bits 64, scales 16, `d` 2.
fn q6_k(block: &[u8; 210]) -> [Chunk; 8] {
    let d = f16_at(block, 208);
    let scale = |group: usize| d * f32::from(block[192 + group] as i8);
    from_fn(|c| {
        let low = packing(4, 64).chunk(block, c);
        let high = packing(2, 32).chunk(&block[128..], c);
        scaled(minus(join(low, high, 4), 32), [scale(2 * c), scale(2 * c + 1)])
    })
}

// Four bits that choose among unevenly spaced levels.

/// The 4-bit floats (E2M1), doubled to make them integers. Their scales are halved to match.
pub(crate) const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// `d` 2, quants 16.
fn iq4_nl(block: &[u8; 18]) -> [Chunk; 1] {
    [scaled(look_up(packing(4, 16).chunk(&block[2..], 0), &codebooks::IQ4), [f16_at(block, 0); 2])]
}

/// `d` 2, the scales' high bits 2 and low bits 4, quants 128.
fn iq4_xs(block: &[u8; 136]) -> [Chunk; 8] {
    from_fn(|c| {
        let scale = packing(4, 1).field(&block[4..], c) | packing(2, 1).field(&block[2..], c) << 4;
        let scale = f16_at(block, 0) * f32::from(scale as i8 - 32);
        scaled(look_up(packing(4, 16).chunk(&block[8..], c), &codebooks::IQ4), [scale; 2])
    })
}

/// `2^(biased - 128)`, exactly, subnormal results included.
#[inline(always)]
pub(crate) fn half_power_of_two(biased: u8) -> f32 {
    f32::from_bits(if biased < 2 { 1 << (21 + biased) } else { u32::from(biased - 1) << 23 })
}

/// An exponent 1, quants 16.
fn mxfp4(block: &[u8; 17]) -> [Chunk; 1] {
    let quants = look_up(packing(4, 16).chunk(&block[1..], 0), &FP4_LEVELS);
    [scaled(quants, [half_power_of_two(block[0]); 2])]
}

/// An unsigned E4M3 scale for each 16 elements 4, quants 32.
fn nvfp4(block: &[u8; 36]) -> [Chunk; 2] {
    let scale = |byte: u8| match (byte >> 3 & 15, byte & 7) {
        // The code of E4M3's NaN.
        _ if byte == 0x7f => 0.0,
        (0, mantissa) => f32::from(mantissa) * half_power_of_two(118),
        (exponent, mantissa) => f32::from(8 + mantissa) * half_power_of_two(117 + exponent),
    };
    from_fn(|c| {
        let quants = look_up(packing(4, 8).chunk(&block[4..], c), &FP4_LEVELS);
        scaled(quants, [scale(block[2 * c]), scale(block[2 * c + 1])])
    })
}

// Codebooks: an index chooses 4 or 8 elements at once. `g` counts groups of 8 in a chunk.

/// A chunk's quants from codebook entries and a byte of signs for each 8 elements.
#[inline(always)]
fn signed<const WIDTH: usize, const ENTRIES: usize>(
    entries: [[i8; WIDTH]; ENTRIES],
    signs: [u8; 4],
) -> [i8; 32] {
    let magnitudes = entries.as_flattened();
    from_fn(|i| if signs[i / 8] >> (i % 8) & 1 == 0 { magnitudes[i] } else { -magnitudes[i] })
}

/// Completes the 7 lowest bits to 8 signs, of which an even number are negative.
#[inline(always)]
fn even_signs(bits: u32) -> u8 {
    let stored = bits as u8 & 127;
    stored | (stored.count_ones() as u8 & 1) << 7
}

/// The scales of the codebook formats are odd multiples of a unit.
#[inline(always)]
fn odd(unit: f32, scale: u8) -> f32 {
    unit * f32::from(2 * scale + 1)
}

/// `d` 2, then for each chunk: indices 4, and a word of four 7-bit signs below a 4-bit scale.
fn iq2_xxs(block: &[u8; 66]) -> [Chunk; 8] {
    from_fn(|c| {
        let entries: [_; 4] = from_fn(|g| codebooks::IQ2_XXS[usize::from(block[2 + 8 * c + g])]);
        let word = u32_at(block, 6 + 8 * c);
        let quants = signed(entries, from_fn(|g| even_signs(word >> (7 * g))));
        scaled(quants, [odd(f16_at(block, 0) / 8.0, (word >> 28) as u8); 2])
    })
}

/// `d` 2, 9-bit indices below 7 signs each 64, scales 8.
fn iq2_xs(block: &[u8; 74]) -> [Chunk; 8] {
    from_fn(|c| {
        let codes: [_; 4] = from_fn(|g| u16_at(block, 2 + 8 * c + 2 * g));
        let entries = codes.map(|code| codebooks::IQ2_XS[usize::from(code & 511)]);
        let quants = signed(entries, codes.map(|code| even_signs(u32::from(code >> 9))));
        let scales = [block[66 + c] & 15, block[66 + c] >> 4];
        scaled(quants, scales.map(|scale| odd(f16_at(block, 0) / 8.0, scale)))
    })
}

/// `d` 2, the indices' low bits 32, signs 32, the indices' high bits 8, scales 8.
fn iq2_s(block: &[u8; 82]) -> [Chunk; 8] {
    let entry = |n: usize| {
        let high = packing(2, 1).field(&block[66..], n);
        codebooks::IQ2_S[usize::from(block[2 + n]) | usize::from(high) << 8]
    };
    from_fn(|c| {
        let entries: [_; 4] = from_fn(|g| entry(4 * c + g));
        let quants = signed(entries, u32_at(block, 34 + 4 * c).to_le_bytes());
        let scales = [block[74 + c] & 15, block[74 + c] >> 4];
        scaled(quants, scales.map(|scale| odd(f16_at(block, 0) / 8.0, scale)))
    })
}

/// `d` 2, indices 64, then for each chunk a word of four 7-bit signs below a 4-bit scale.
fn iq3_xxs(block: &[u8; 98]) -> [Chunk; 8] {
    from_fn(|c| {
        let entries: [_; 8] = from_fn(|n| codebooks::IQ3_XXS[usize::from(block[2 + 8 * c + n])]);
        let word = u32_at(block, 66 + 4 * c);
        let quants = signed(entries, from_fn(|g| even_signs(word >> (7 * g))));
        scaled(quants, [odd(f16_at(block, 0) / 4.0, (word >> 28) as u8); 2])
    })
}

/// `d` 2, the indices' low bits 64 and high bits 8, signs 32, scales 4.
fn iq3_s(block: &[u8; 110]) -> [Chunk; 8] {
    let entry = |n: usize| {
        let high = packing(1, 1).field(&block[66..], n);
        codebooks::IQ3_S[usize::from(block[2 + n]) | usize::from(high) << 8]
    };
    from_fn(|c| {
        let entries: [_; 8] = from_fn(|n| entry(8 * c + n));
        let quants = signed(entries, u32_at(block, 74 + 4 * c).to_le_bytes());
        scaled(quants, [odd(f16_at(block, 0), packing(4, 1).field(&block[106..], c)); 2])
    })
}

/// IQ1 moves each entry of -1, 0 and 1 up or down by an eighth, so its quants count eighths.
#[inline(always)]
fn eighths(indices: [usize; 4], down: [bool; 4]) -> [i8; 32] {
    from_fn(|i| 8 * codebooks::IQ1[indices[i / 8]][i % 8] + if down[i / 8] { -1 } else { 1 })
}

/// `d` 2, the indices' low bits 32, then for each chunk 16 bits: four times 3 high bits of an
/// index, a 3-bit scale and the direction of the move.
fn iq1_s(block: &[u8; 50]) -> [Chunk; 8] {
    from_fn(|c| {
        let code = usize::from(u16_at(block, 34 + 2 * c));
        let indices = from_fn(|g| usize::from(block[2 + 4 * c + g]) | (code >> (3 * g) & 7) << 8);
        let scale = odd(f16_at(block, 0) / 8.0, (code >> 12 & 7) as u8);
        scaled(eighths(indices, [code >> 15 == 1; 4]), [scale; 2])
    })
}

/// The indices' low bits 32, their 3 high bits below the direction of the move 16, then four
/// times 16 bits: four 3-bit scales below a quarter of `d`.
fn iq1_m(block: &[u8; 56]) -> [Chunk; 8] {
    let codes: [_; 4] = from_fn(|n| u16_at(block, 48 + 2 * n));
    let d = f16::from_bits((0..4).map(|n| (codes[n] >> 12) << (4 * n)).sum()).to_f32();
    let scale = |group: usize| odd(d / 8.0, (codes[group / 4] >> (group % 4 * 3) & 7) as u8);
    from_fn(|c| {
        let high: [_; 4] = from_fn(|g| packing(4, 1).field(&block[32..], 4 * c + g));
        let indices = from_fn(|g| usize::from(block[4 * c + g]) | usize::from(high[g] & 7) << 8);
        scaled(eighths(indices, high.map(|bits| bits >= 8)), [scale(2 * c), scale(2 * c + 1)])
    })
}
