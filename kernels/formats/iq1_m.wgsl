// IQ1_M: IQ1_S with a scale for each half chunk, and a sign of the eighth for each 8 elements. So
// its quants count eighths. Planes: the indices; the codes, which end in the four signs; two words
// that each hold eight 3-bit scales below a byte of f16 d.

@uses formats/blocks, formats/chunk, formats/grids;
@requires fn iq1_grid_at(indices: vec4<u32>) -> vec4<u32>;

struct IQ1_M {
    indices: u32,
    codes: u32,
    header: vec2<u32>,
}

fn decode_iq1_m(packed: IQ1_M, chunk: u32) -> Chunk {
    let code = packed.codes >> (chunk % 2u * 16u);
    let entries = iq1_entries(iq1_grid_at(four_indices(packed.indices, code, 10u)), code);
    let raised = ((vec4(~code) >> vec4(12u, 13u, 14u, 15u)) & vec4(1u)) * 0x02020202u;
    let low = two_octets(entries.xy, 0x03030303u) * 8u + raised.xxyy;
    let high = two_octets(entries.zw, 0x03030303u) * 8u + raised.zzww;

    let d = f16_in((packed.header.x >> 24u) | ((packed.header.y >> 16u) & 0xff00u), 0u);
    let scales = select(packed.header.x, packed.header.y, chunk % 8u >= 4u) >> (chunk % 4u * 6u);
    let scale = odd_multiples(d / 8.0, vec2(scales, scales >> 3u) & vec2(7u));
    return Chunk(low, high, scale, -9.0 * scale);
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> IQ1_M {
    return IQ1_M(
        SELF_load4(start, 0u, chunk),
        SELF_load4(start, 32u, chunk / 2u),
        SELF_load8(start, 48u, chunk / 8u),
    );
}
