// Q6_K: d × scale × (q - 32), in blocks of 8 chunks. Planes: 128 bytes of nibbles, 64 bytes of
// top bits, a signed byte of scale for each half chunk, f16 d. A half chunk's top bits are one
// word, in which bits 2w and 2w + 1 of byte b belong to element 4w + b.

@uses formats/blocks, formats/chunk;

struct Q6_K {
    nibbles: vec4<u32>,
    top_bits: vec2<u32>,
    scales: u32,
    factors: u32,
}

fn spread_q6_k(bits: u32) -> vec4<u32> {
    return vec4(bits << 4u, bits << 2u, bits, bits >> 2u) & vec4(0x30303030u);
}

fn decode_q6_k(packed: Q6_K, chunk: u32) -> Chunk {
    let low = low_nibbles(packed.nibbles) | spread_q6_k(packed.top_bits.x);
    let high = high_nibbles(packed.nibbles) | spread_q6_k(packed.top_bits.y);
    let integers = signed_bytes(packed.scales >> (chunk % 2u * 16u)).xy;
    let scale = f16_in(packed.factors, chunk / 8u) * vec2<f32>(integers);
    return Chunk(low, high, scale, -32.0 * scale);
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> Q6_K {
    return Q6_K(
        SELF_load16(start, 0u, chunk),
        SELF_load8(start, 128u, chunk),
        SELF_load4(start, 192u, chunk / 2u),
        SELF_load4(start, 208u, chunk / 16u),
    );
}
