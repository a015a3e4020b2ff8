// IQ3_XXS: blocks of 8 chunks. Planes: 64 indices of 8 bits; for each chunk 28 signs below a 4-bit
// scale; f16 d.

@uses formats/blocks, formats/chunk, formats/grids;
@requires fn iq3_xxs_grid_at(indices: vec4<u32>) -> vec4<u32>;

struct IQ3_XXS {
    indices: vec2<u32>,
    signs: u32,
    factors: u32,
}

fn decode_iq3_xxs(packed: IQ3_XXS, chunk: u32) -> Chunk {
    let low = iq3_xxs_grid_at(four_indices(packed.indices.x, 0u, 8u));
    let high = iq3_xxs_grid_at(four_indices(packed.indices.y, 0u, 8u));
    let scale = odd_multiples(f16_in(packed.factors, chunk / 8u) / 4.0, vec2(packed.signs >> 28u));
    return signed_chunk(low, high, even_signs(packed.signs), scale);
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> IQ3_XXS {
    return IQ3_XXS(
        SELF_load8(start, 0u, chunk),
        SELF_load4(start, 64u, chunk),
        SELF_load4(start, 96u, chunk / 16u),
    );
}
