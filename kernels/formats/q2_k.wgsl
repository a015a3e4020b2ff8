// Q2_K: d × scale × q - m × minimum, in blocks of 8 chunks. Planes: 64 bytes of bit pairs, a
// nibble of scale and one of minimum for each half chunk, f16 d and m.

@uses formats/blocks, formats/chunk;

struct Q2_K {
    pairs: vec2<u32>,
    scales: u32,
    factors: u32,
}

fn decode_q2_k(packed: Q2_K, chunk: u32) -> Chunk {
    let scales = packed.scales >> (chunk % 2u * 16u);
    let nibbles = vec4<f32>((vec4(scales) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u));
    let factors = unpack2x16float(packed.factors);
    let low = bit_pairs(packed.pairs.x);
    return Chunk(low, bit_pairs(packed.pairs.y), factors.x * nibbles.xz, -factors.y * nibbles.yw);
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> Q2_K {
    return Q2_K(
        SELF_load8(start, 0u, chunk),
        SELF_load4(start, 64u, chunk / 2u),
        SELF_load4(start, 80u, chunk / 8u),
    );
}
