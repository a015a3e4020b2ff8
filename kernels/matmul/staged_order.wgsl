// The order of a staged row, which is the one in which the weights come out of their decoder.

// 0: as they come. 1: for `chunk_halves.wgsl`. 2: for `fragments_in_registers.wgsl`.
override ORDER: u32;

// Puts four neighbours into the staged order, or back.
fn reordered(values: vec4<f32>) -> vec4<f32> {
    return select(values.xzyw, values, ORDER == 0u);
}

// The two words of the row that hold the four elements from `column` on.
fn staged_words(column: u32) -> vec2<u32> {
    if ORDER == 2u {
        return vec2(column / 128u * 64u + column % 32u * 2u + column / 32u % 4u) + vec2(0u, 4u);
    }
    return vec2(column / 2u) + vec2(0u, 1u);
}
