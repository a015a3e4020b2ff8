// IQ4_NL: d × level[q]. Planes: 16 bytes of nibbles, f16 d.

@uses formats/blocks, formats/chunk, formats/iq4;

struct IQ4_NL {
    nibbles: vec4<u32>,
    scales: u32,
}

fn decode_iq4_nl(packed: IQ4_NL, chunk: u32) -> Chunk {
    return iq4_chunk(packed.nibbles, f16_in(packed.scales, chunk));
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> IQ4_NL {
    return IQ4_NL(SELF_load16(start, 0u, chunk), SELF_load4(start, 16u, chunk / 2u));
}
