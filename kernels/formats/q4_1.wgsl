// Q4_1: d × q + m. Planes: 16 bytes of nibbles, f16 d and m.

@uses formats/blocks, formats/chunk;

struct Q4_1 {
    nibbles: vec4<u32>,
    line: u32,
}

fn decode_q4_1(packed: Q4_1, chunk: u32) -> Chunk {
    let line = unpack2x16float(packed.line);
    return Chunk(low_nibbles(packed.nibbles), high_nibbles(packed.nibbles), line.xx, line.yy);
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> Q4_1 {
    return Q4_1(SELF_load16(start, 0u, chunk), SELF_load4(start, 16u, chunk));
}
