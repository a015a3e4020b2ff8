//! The planes of every quantized type, each as a list of bits of GGUF's block.
//!
//! A lane decodes one chunk of 32 elements, so a chunk's bits are brought together, in an order
//! that becomes bytes in a few operations on whole words. `blocks::unpack` describes the blocks.
//! A plane must start at a multiple of the size of its loads, so the widest come first.

use std::array::from_fn;
use std::ops::Range;

use crate::dtype::blocks::{Packing, packing};
use crate::dtype::types::DType;

/// Positions in a block, from the lowest bit of its first byte.
pub(super) type Bits = Vec<usize>;

pub(super) fn of(dtype: DType) -> Vec<Bits> {
    match dtype {
        DType::Q1_0 => vec![quants(2, 128, packing(1, 1)), bytes(0..2)],
        DType::Q2_0 => vec![quants(2, 64, packing(2, 1)), bytes(0..2)],
        DType::Q4_0 | DType::IQ4_NL => vec![bytes(2..18), bytes(0..2)],
        DType::Q4_1 => vec![bytes(4..20), bytes(0..4)],
        DType::Q5_0 => vec![bytes(6..22), bytes(2..6), bytes(0..2)],
        DType::Q5_1 => vec![bytes(8..24), quants(4, 32, packing(1, 1)), bytes(0..4)],
        DType::Q8_0 => vec![bytes(2..18), bytes(18..34), bytes(0..2)],
        DType::Q2_K => vec![quants(16, 256, packing(2, 32)), bytes(0..16), bytes(80..84)],
        DType::Q3_K => vec![
            quants(32, 256, packing(2, 32)),
            quants(0, 256, packing(1, 32)),
            repack(96, 16, packing(4, 8), packing(4, 1)),
            repack(104, 16, packing(2, 4), packing(2, 1)),
            bytes(108..110),
        ],
        DType::Q4_K => vec![quants(16, 256, packing(4, 32)), bytes(0..16)],
        DType::Q5_K => {
            vec![quants(48, 256, packing(4, 32)), bytes(0..16), quants(16, 256, packing(1, 32))]
        }
        DType::Q6_K => vec![
            quants(0, 256, packing(4, 64)),
            quants(128, 256, packing(2, 32)),
            bytes(192..208),
            bytes(208..210),
        ],
        DType::IQ1_S => iq1_s(),
        DType::IQ1_M => iq1_m(),
        DType::IQ2_XXS => iq2_xxs(),
        DType::IQ2_XS => iq2_xs(),
        DType::IQ2_S => iq2_s(),
        DType::IQ3_XXS => vec![bytes(2..66), each(8, |c| even_signs(66 + 4 * c)), bytes(0..2)],
        DType::IQ3_S => iq3_s(),
        DType::IQ4_XS => vec![bytes(8..136), bytes(0..8)],
        DType::TQ1_0 => vec![bytes(0..48), bytes(48..52), bytes(52..54)],
        DType::TQ2_0 => vec![quants(0, 256, packing(2, 32)), bytes(64..66)],
        DType::MXFP4 => vec![bytes(1..17), bytes(0..1)],
        DType::NVFP4 => vec![quants(4, 64, packing(4, 8)), bytes(0..4)],
        DType::F32 | DType::F16 | DType::BF16 | DType::F64 => panic!("{dtype} has no blocks"),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 | DType::U8 | DType::Bool => {
            panic!("{dtype} has no blocks")
        }
    }
}

pub(super) fn bytes(range: Range<usize>) -> Bits {
    (8 * range.start..8 * range.end).collect()
}

/// `count` bits, from bit `first` of the number that starts at byte `start`.
fn bits(start: usize, first: usize, count: usize) -> Bits {
    (8 * start + first..).take(count).collect()
}

fn each(count: usize, part: impl Fn(usize) -> Bits) -> Bits {
    (0..count).flat_map(part).collect()
}

/// The `count` fields that start at byte `start`, packed in another way.
fn repack(start: usize, count: usize, from: Packing, to: Packing) -> Bits {
    let mut order: Vec<usize> = (0..count).collect();
    order.sort_by_key(|&field| to.locate(field));
    each(count, |place| {
        let (byte, shift) = from.locate(order[place]);
        bits(start + byte, shift, from.bits)
    })
}

/// Quants as the decoders take them: nibbles as in Q4_0, and narrower fields so that a shift and a
/// mask bring four consecutive ones into the bytes of a word.
pub(super) fn quants(start: usize, count: usize, from: Packing) -> Bits {
    repack(start, count, from, packing(from.bits, if from.bits == 4 { 16 } else { 4 }))
}

// The formats with grids. `c` counts the chunks of a block, and `g` the groups of 8 in a chunk.

/// Four indices end to end: the word that they fill, and the bits that are left.
fn indices(index: impl Fn(usize) -> Bits) -> (Bits, Bits) {
    let mut word = each(4, index);
    let rest = word.split_off(32);
    (word, rest)
}

/// A chunk's word of signs, in which bit `g + 4h` of byte `b` is `sign(g, 4h + b)`. So the last
/// sign of each group, which some formats leave out, is in the top four bits.
fn signs(sign: impl Fn(usize, usize) -> usize) -> Bits {
    (0..32).map(|bit| sign(bit % 4, bit % 8 / 4 * 4 + bit / 8)).collect()
}

fn all_signs(start: usize) -> Bits {
    signs(|g, element| 8 * (start + g) + element)
}

/// From four times 7 signs below a 4-bit scale, which keeps its place.
fn even_signs(start: usize) -> Bits {
    signs(|g, element| 8 * start + if element < 7 { 7 * g + element } else { 28 + g })
}

fn iq2_xxs() -> Vec<Bits> {
    let chunk = |c| [bytes(2 + 8 * c..6 + 8 * c), even_signs(6 + 8 * c)].concat();
    vec![each(8, chunk), bytes(0..2)]
}

fn iq2_xs() -> Vec<Bits> {
    let chunk = |c| {
        let code = |g| 2 + 8 * c + 2 * g;
        let (word, rest) = indices(|g| bits(code(g), 0, 9));
        let sign =
            |g: usize, element| if element < 7 { 8 * code(g) + 9 + element } else { rest[g] };
        [word, signs(sign)].concat()
    };
    vec![each(8, chunk), bytes(66..74), bytes(0..2)]
}

fn iq2_s() -> Vec<Bits> {
    let index = |n| [bits(2 + n, 0, 8), bits(66, 2 * n, 2)].concat();
    let chunks: [_; 8] = from_fn(|c| indices(|g| index(4 * c + g)));
    vec![
        each(8, |c| [chunks[c].0.clone(), all_signs(34 + 4 * c)].concat()),
        each(8, |c| [chunks[c].1.clone(), bits(74 + c, 0, 8)].concat()),
        bytes(0..2),
    ]
}

fn iq3_s() -> Vec<Bits> {
    let index = |n| [bits(2 + n, 0, 8), bits(66, n, 1)].concat();
    let halves: [_; 16] = from_fn(|half| indices(|n| index(4 * half + n)));
    vec![
        each(16, |half| halves[half].0.clone()),
        each(8, |c| all_signs(74 + 4 * c)),
        each(16, |half| halves[half].1.clone()),
        bytes(106..110),
        bytes(0..2),
    ]
}

/// The two planes of IQ1's 11-bit indices: for each chunk a word of their low 10 bits, and 16 bits
/// with the rest of those, their top bits, and four `flags`.
fn iq1(index: impl Fn(usize, usize) -> Bits, flags: impl Fn(usize) -> Bits) -> [Bits; 2] {
    let chunks: [_; 8] = from_fn(|c| indices(|g| index(c, g)[..10].to_vec()));
    let top_bits = |c| each(4, |g| vec![index(c, g)[10]]);
    [
        each(8, |c| chunks[c].0.clone()),
        each(8, |c| [chunks[c].1.clone(), top_bits(c), flags(c)].concat()),
    ]
}

fn iq1_s() -> Vec<Bits> {
    let [words, codes] = iq1(
        |c, g| [bits(2 + 4 * c + g, 0, 8), bits(34 + 2 * c, 3 * g, 3)].concat(),
        |c| bits(34 + 2 * c, 12, 4),
    );
    vec![words, codes, bytes(0..2)]
}

fn iq1_m() -> Vec<Bits> {
    let [words, codes] = iq1(
        |c, g| [bits(4 * c + g, 0, 8), bits(32 + 2 * c, 4 * g, 3)].concat(),
        |c| each(4, |g| bits(32 + 2 * c, 4 * g + 3, 1)),
    );
    let scales_and_half_of_d = |word| {
        let parts = [(0, 12), (16, 12), (12, 4), (28, 4)];
        parts.map(|(first, count)| bits(48 + 4 * word, first, count)).concat()
    };
    vec![words, codes, each(2, scales_and_half_of_d)]
}
