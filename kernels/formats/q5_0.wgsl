// Q5_0: d × (q - 16). Planes: 16 bytes of nibbles, 32 fifth bits, f16 d.

@uses formats/blocks, formats/chunk;

struct Q5_0 {
    nibbles: vec4<u32>,
    fifth_bits: u32,
    scales: u32,
}

// Moves each of the 16 low bits to bit 4 of a byte of its own. The product is four shifted copies.
fn spread_q5_0(bits: u32) -> vec4<u32> {
    let fours = (vec4(bits) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u);
    return (fours * 0x02040810u) & vec4(0x10101010u);
}

fn decode_q5_0(packed: Q5_0, chunk: u32) -> Chunk {
    let low = low_nibbles(packed.nibbles) | spread_q5_0(packed.fifth_bits);
    let high = high_nibbles(packed.nibbles) | spread_q5_0(packed.fifth_bits >> 16u);
    let scale = vec2(f16_in(packed.scales, chunk));
    return Chunk(low, high, scale, -16.0 * scale);
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> Q5_0 {
    return Q5_0(
        SELF_load16(start, 0u, chunk),
        SELF_load4(start, 16u, chunk),
        SELF_load4(start, 20u, chunk / 2u),
    );
}
