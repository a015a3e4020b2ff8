// NVFP4: scale × a 4-bit float, in blocks of 2 chunks. Planes: 32 bytes of nibbles, an unsigned
// E4M3 scale for each half chunk.

@uses formats/blocks, formats/chunk, formats/fp4;

struct NVFP4 {
    nibbles: vec4<u32>,
    scales: u32,
}

fn decode_nvfp4(packed: NVFP4, chunk: u32) -> Chunk {
    let bytes = (vec2(packed.scales >> (chunk % 2u * 16u)) >> vec2(0u, 8u)) & vec2(255u);
    // Moved into an f16, the bits stand for a 256th of the scale. E4M3's NaN counts as 0.
    let scales = unpack2x16float(((bytes.x << 7u) | (bytes.y << 23u)) & 0x3f803f80u);
    return fp4_chunk(packed.nibbles, select(128.0 * scales, vec2(0.0), bytes == vec2(0x7fu)));
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> NVFP4 {
    return NVFP4(SELF_load16(start, 0u, chunk), SELF_load4(start, 32u, chunk / 2u));
}
