// IQ3_S: blocks of 8 chunks. Planes: for each half chunk a word of four 9-bit indices; 32 bytes of
// signs; for each half chunk the indices' last 4 bits; a 4-bit scale for each chunk; f16 d.

@uses formats/blocks, formats/chunk, formats/grids;
@requires fn iq3_s_grid_at(indices: vec4<u32>) -> vec4<u32>;

struct IQ3_S {
    indices: vec2<u32>,
    signs: u32,
    last_bits: u32,
    scales: u32,
    factors: u32,
}

fn decode_iq3_s(packed: IQ3_S, chunk: u32) -> Chunk {
    let last_bits = packed.last_bits >> (chunk % 4u * 8u);
    let low = iq3_s_grid_at(four_indices(packed.indices.x, last_bits, 9u));
    let high = iq3_s_grid_at(four_indices(packed.indices.y, last_bits >> 4u, 9u));
    let scale = vec2((packed.scales >> (chunk % 8u * 4u)) & 15u);
    let factor = f16_in(packed.factors, chunk / 8u);
    return signed_chunk(low, high, packed.signs, odd_multiples(factor, scale));
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> IQ3_S {
    return IQ3_S(
        SELF_load8(start, 0u, chunk),
        SELF_load4(start, 64u, chunk),
        SELF_load4(start, 96u, chunk / 4u),
        SELF_load4(start, 104u, chunk / 8u),
        SELF_load4(start, 108u, chunk / 16u),
    );
}
