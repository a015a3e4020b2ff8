// IQ2_S: blocks of 8 chunks. Planes: for each chunk a word of four 10-bit indices and one of signs;
// for each chunk the indices' last 8 bits below two 4-bit scales; f16 d.

@uses formats/blocks, formats/chunk, formats/grids;
@requires fn iq2_s_grid_at(indices: vec4<u32>) -> vec4<u32>;

struct IQ2_S {
    words: vec2<u32>,
    codes: u32,
    factors: u32,
}

fn decode_iq2_s(packed: IQ2_S, chunk: u32) -> Chunk {
    let code = packed.codes >> (chunk % 2u * 16u);
    let entries = iq2_s_grid_at(four_indices(packed.words.x, code, 10u));
    let factor = f16_in(packed.factors, chunk / 8u);
    return iq2_chunk(entries, packed.words.y, factor, two_nibbles(code >> 8u));
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> IQ2_S {
    return IQ2_S(
        SELF_load8(start, 0u, chunk),
        SELF_load4(start, 64u, chunk / 2u),
        SELF_load4(start, 80u, chunk / 16u),
    );
}
