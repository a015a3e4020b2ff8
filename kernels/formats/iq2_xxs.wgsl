// IQ2_XXS: blocks of 8 chunks. Planes: for each chunk a word of four 8-bit indices and one of 28
// signs below a 4-bit scale; f16 d.

@uses formats/blocks, formats/chunk, formats/grids;
@requires fn iq2_xxs_grid_at(indices: vec4<u32>) -> vec4<u32>;

struct IQ2_XXS {
    words: vec2<u32>,
    factors: u32,
}

fn decode_iq2_xxs(packed: IQ2_XXS, chunk: u32) -> Chunk {
    let entries = iq2_xxs_grid_at(four_indices(packed.words.x, 0u, 8u));
    let d = f16_in(packed.factors, chunk / 8u);
    return iq2_chunk(entries, even_signs(packed.words.y), d, vec2(packed.words.y >> 28u));
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> IQ2_XXS {
    return IQ2_XXS(SELF_load8(start, 0u, chunk), SELF_load4(start, 64u, chunk / 16u));
}
