// Q8_0: d × q. Planes: the first 16 quants, the last 16, f16 d.

@uses formats/blocks, formats/chunk;

struct Q8_0 {
    low: vec4<u32>,
    high: vec4<u32>,
    scales: u32,
}

fn decode_q8_0(packed: Q8_0, chunk: u32) -> Chunk {
    return Chunk(packed.low, packed.high, vec2(f16_in(packed.scales, chunk)), vec2(0.0));
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> Q8_0 {
    return Q8_0(
        SELF_load16(start, 0u, chunk),
        SELF_load16(start, 16u, chunk),
        SELF_load4(start, 32u, chunk / 2u),
    );
}
