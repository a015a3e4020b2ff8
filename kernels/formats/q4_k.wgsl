// Q4_K: scale × q - minimum, in blocks of 8 chunks. Planes: 128 bytes of nibbles, the header.

@uses formats/blocks, formats/chunk;

struct Q4_K {
    nibbles: vec4<u32>,
    header: vec4<u32>,
}

fn decode_q4_k(packed: Q4_K, chunk: u32) -> Chunk {
    let line = k_scale_and_bias(packed.header, chunk);
    return Chunk(low_nibbles(packed.nibbles), high_nibbles(packed.nibbles), line.xx, line.yy);
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> Q4_K {
    return Q4_K(SELF_load16(start, 0u, chunk), SELF_load16(start, 128u, chunk / 8u));
}
