// Q4_0: d × (q - 8). Planes: 16 bytes of nibbles, f16 d.

@uses formats/blocks, formats/chunk;

struct Q4_0 {
    nibbles: vec4<u32>,
    scales: u32,
}

fn decode_q4_0(packed: Q4_0, chunk: u32) -> Chunk {
    let scale = vec2(f16_in(packed.scales, chunk));
    return Chunk(low_nibbles(packed.nibbles), high_nibbles(packed.nibbles), scale, -8.0 * scale);
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> Q4_0 {
    return Q4_0(SELF_load16(start, 0u, chunk), SELF_load4(start, 16u, chunk / 2u));
}
