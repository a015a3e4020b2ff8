// MXFP4: 2^(e - 127) × a 4-bit float. Planes: 16 bytes of nibbles, the byte e.

@uses formats/blocks, formats/chunk, formats/fp4;

struct MXFP4 {
    nibbles: vec4<u32>,
    exponents: u32,
}

// 2^(e - 128), which is subnormal for the two least.
fn mxfp4_unit(e: u32) -> f32 {
    return bitcast<f32>(select((e - 1u) << 23u, (e + 1u) << 21u, e < 2u));
}

fn decode_mxfp4(packed: MXFP4, chunk: u32) -> Chunk {
    return fp4_chunk(packed.nibbles, vec2(mxfp4_unit((packed.exponents >> (chunk % 4u * 8u)) & 255u)));
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> MXFP4 {
    return MXFP4(SELF_load16(start, 0u, chunk), SELF_load4(start, 16u, chunk / 4u));
}

// Of all the chunks in a row. The padding after its exponents is zeros.
fn SELF_largest_scale(start: u32) -> f32 {
    var largest = vec4(0u);
    for (var i = 0u; i < div_ceil(SELF_LEN, 16u * 32u); i++) {
        let bytes = SELF_load16(start, 16u, i);
        // Words compare by their top bytes first.
        largest = max(largest, max(bytes, bytes << vec4(8u)));
        largest = max(largest, max(bytes << vec4(16u), bytes << vec4(24u)));
    }
    return mxfp4_unit(max(max(largest.x, largest.y), max(largest.z, largest.w)) >> 24u);
}
