// TQ2_0: d × (q - 1), in blocks of 8 chunks. Planes: 64 bytes of bit pairs, f16 d.

@uses formats/blocks, formats/chunk;

struct TQ2_0 {
    pairs: vec2<u32>,
    scales: u32,
}

fn decode_tq2_0(packed: TQ2_0, chunk: u32) -> Chunk {
    let scale = vec2(f16_in(packed.scales, chunk / 8u));
    return Chunk(bit_pairs(packed.pairs.x), bit_pairs(packed.pairs.y), scale, -scale);
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> TQ2_0 {
    return TQ2_0(SELF_load8(start, 0u, chunk), SELF_load4(start, 64u, chunk / 16u));
}
