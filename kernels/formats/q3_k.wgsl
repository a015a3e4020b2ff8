// Q3_K: d × (scale - 32) × (q - 4), in blocks of 8 chunks. Planes: 64 bytes of bit pairs, 32 bytes
// of third bits, the low 4 bits of each half chunk's scale, the high 2, f16 d.

@uses formats/blocks, formats/chunk;

struct Q3_K {
    pairs: vec2<u32>,
    third_bits: u32,
    low_scales: u32,
    high_scales: u32,
    factors: u32,
}

fn decode_q3_k(packed: Q3_K, chunk: u32) -> Chunk {
    let low = bit_pairs(packed.pairs.x) | single_bits(packed.third_bits, 2u);
    let high = bit_pairs(packed.pairs.y) | single_bits(packed.third_bits >> 4u, 2u);
    let top_bits = (vec2(packed.high_scales >> (chunk % 8u * 4u)) << vec2(4u, 2u)) & vec2(48u);
    let integers = two_nibbles(packed.low_scales >> (chunk % 4u * 8u)) | top_bits;
    let scale = f16_in(packed.factors, chunk / 8u) * (vec2<f32>(integers) - 32.0);
    return Chunk(low, high, scale, -4.0 * scale);
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> Q3_K {
    return Q3_K(
        SELF_load8(start, 0u, chunk),
        SELF_load4(start, 64u, chunk),
        SELF_load4(start, 96u, chunk / 4u),
        SELF_load4(start, 104u, chunk / 8u),
        SELF_load4(start, 108u, chunk / 16u),
    );
}
