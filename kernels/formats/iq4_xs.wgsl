// IQ4_XS: d × (scale - 32) × level[q], in blocks of 8 chunks. Planes: 128 bytes of nibbles, and a
// header of f16 d, the high 2 bits of each chunk's scale, and the low 4.

@uses formats/blocks, formats/chunk, formats/iq4;

struct IQ4_XS {
    nibbles: vec4<u32>,
    header: vec2<u32>,
}

fn decode_iq4_xs(packed: IQ4_XS, chunk: u32) -> Chunk {
    let bits = (packed.header >> vec2(12u + chunk % 8u * 2u, chunk % 8u * 4u)) & vec2(48u, 15u);
    return iq4_chunk(packed.nibbles, f16_in(packed.header.x, 0u) * (f32(bits.x | bits.y) - 32.0));
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> IQ4_XS {
    return IQ4_XS(SELF_load16(start, 0u, chunk), SELF_load8(start, 128u, chunk / 8u));
}
