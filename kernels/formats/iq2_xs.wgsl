// IQ2_XS: blocks of 8 chunks. Planes: for each chunk a word of four 9-bit indices and one of 28
// signs below the indices' last bits; a 4-bit scale for each half chunk; f16 d.

@uses formats/blocks, formats/chunk, formats/grids;
@requires fn iq2_xs_grid_at(indices: vec4<u32>) -> vec4<u32>;

struct IQ2_XS {
    words: vec2<u32>,
    scales: u32,
    factors: u32,
}

fn decode_iq2_xs(packed: IQ2_XS, chunk: u32) -> Chunk {
    let entries = iq2_xs_grid_at(four_indices(packed.words.x, packed.words.y >> 28u, 9u));
    let scales = two_nibbles(packed.scales >> (chunk % 4u * 8u));
    return iq2_chunk(entries, even_signs(packed.words.y), f16_in(packed.factors, chunk / 8u), scales);
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> IQ2_XS {
    return IQ2_XS(
        SELF_load8(start, 0u, chunk),
        SELF_load4(start, 64u, chunk / 4u),
        SELF_load4(start, 72u, chunk / 16u),
    );
}
