// Q5_K: Q4_K with a third plane, of fifth bits. Bit w of their byte b belongs to element 4w + b.

@uses formats/blocks, formats/chunk;

struct Q5_K {
    nibbles: vec4<u32>,
    header: vec4<u32>,
    fifth_bits: u32,
}

fn decode_q5_k(packed: Q5_K, chunk: u32) -> Chunk {
    let bits = vec4(packed.fifth_bits);
    let low = low_nibbles(packed.nibbles) | ((bits << vec4(4u, 3u, 2u, 1u)) & vec4(0x10101010u));
    let high = high_nibbles(packed.nibbles) | ((bits >> vec4(0u, 1u, 2u, 3u)) & vec4(0x10101010u));
    let line = k_scale_and_bias(packed.header, chunk);
    return Chunk(low, high, line.xx, line.yy);
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> Q5_K {
    return Q5_K(
        SELF_load16(start, 0u, chunk),
        SELF_load16(start, 128u, chunk / 8u),
        SELF_load4(start, 144u, chunk),
    );
}
