// Q5_1: d × q + m. Planes: 16 bytes of nibbles, 32 fifth bits, f16 d and m.

@uses formats/blocks, formats/chunk;

struct Q5_1 {
    nibbles: vec4<u32>,
    fifth_bits: u32,
    line: u32,
}

fn decode_q5_1(packed: Q5_1, chunk: u32) -> Chunk {
    let low = low_nibbles(packed.nibbles) | single_bits(packed.fifth_bits, 4u);
    let high = high_nibbles(packed.nibbles) | single_bits(packed.fifth_bits >> 4u, 4u);
    let line = unpack2x16float(packed.line);
    return Chunk(low, high, line.xx, line.yy);
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> Q5_1 {
    return Q5_1(
        SELF_load16(start, 0u, chunk),
        SELF_load4(start, 16u, chunk),
        SELF_load4(start, 20u, chunk),
    );
}
