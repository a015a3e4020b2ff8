// The 16 levels of IQ4. Each has a bank of shared memory to itself, so lanes never wait for each
// other, as they would in a table of all pairs.

@uses formats/chunk;
@requires fn iq4_levels_at(indices: vec4<u32>) -> vec4<u32>;

// For the nibble at bit `shift` of each byte.
fn iq4_quad(bytes: u32, shift: u32) -> u32 {
    let levels = iq4_levels_at((vec4(bytes) >> (vec4(0u, 8u, 16u, 24u) + shift)) & vec4(15u));
    return levels.x + (levels.y << 8u) + (levels.z << 16u) + (levels.w << 24u);
}

fn iq4_half(bytes: vec4<u32>, shift: u32) -> vec4<u32> {
    return vec4(
        iq4_quad(bytes.x, shift),
        iq4_quad(bytes.y, shift),
        iq4_quad(bytes.z, shift),
        iq4_quad(bytes.w, shift),
    );
}

fn iq4_chunk(nibbles: vec4<u32>, scale: f32) -> Chunk {
    return Chunk(iq4_half(nibbles, 0u), iq4_half(nibbles, 4u), vec2(scale), vec2(0.0));
}
