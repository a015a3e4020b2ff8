// IQ1_S: scale × (q - 1 ± 1/8), in blocks of 8 chunks. Planes: for each chunk a word of four 10-bit
// indices; for each chunk a code of the indices' last 8 bits, four choices, a 3-bit scale and the
// sign of the eighth; f16 d.

@uses formats/blocks, formats/chunk, formats/grids;
@requires fn iq1_grid_at(indices: vec4<u32>) -> vec4<u32>;

struct IQ1_S {
    indices: u32,
    codes: u32,
    factors: u32,
}

fn decode_iq1_s(packed: IQ1_S, chunk: u32) -> Chunk {
    let code = packed.codes >> (chunk % 2u * 16u);
    let entries = iq1_entries(iq1_grid_at(four_indices(packed.indices, code, 10u)), code);
    let scale = odd_multiples(f16_in(packed.factors, chunk / 8u), vec2((code >> 12u) & 7u));
    let bias = scale * select(-0.875, -1.125, (code & 0x8000u) != 0u);
    return Chunk(two_octets(entries.xy, 0x03030303u), two_octets(entries.zw, 0x03030303u), scale, bias);
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> IQ1_S {
    return IQ1_S(
        SELF_load4(start, 0u, chunk),
        SELF_load4(start, 32u, chunk / 2u),
        SELF_load4(start, 48u, chunk / 16u),
    );
}
