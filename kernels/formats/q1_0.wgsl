// Q1_0: d or -d, in blocks of 4 chunks. Planes: 16 bytes of bits, f16 d.

@uses formats/blocks, formats/chunk;

struct Q1_0 {
    bits: u32,
    scales: u32,
}

fn decode_q1_0(packed: Q1_0, chunk: u32) -> Chunk {
    let scale = vec2(f16_in(packed.scales, chunk / 4u));
    return Chunk(single_bits(packed.bits, 0u), single_bits(packed.bits >> 4u, 0u), 2.0 * scale, -scale);
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> Q1_0 {
    return Q1_0(SELF_load4(start, 0u, chunk), SELF_load4(start, 16u, chunk / 8u));
}
