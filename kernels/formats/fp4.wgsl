// 4-bit floats: a sign above the number of one of 0, 1, 2, 3, 4, 6, 8 and 12 halves.

@uses formats/chunk;

// `unit` is what one half is worth. A word's eight nibbles are decoded at once, with no table.
fn fp4_chunk(nibbles: vec4<u32>, unit: vec2<f32>) -> Chunk {
    let ones = vec4(0x11111111u);
    // Numbers 5, 6 and 7 are 1, 2 and 5 short of their magnitudes.
    let past_four = nibbles & (((nibbles >> vec4(2u)) & ones) * 3u);
    let magnitudes = (nibbles & (ones * 7u)) + past_four + (past_four & (past_four << vec4(1u)));
    // 15 plus the value is the sum of two nibbles: of 15 - m and 0, or of m and 15.
    let negative = ((nibbles >> vec4(3u)) & ones) * 15u;
    let low = low_nibbles(magnitudes ^ negative) + low_nibbles(~negative);
    let high = high_nibbles(magnitudes ^ negative) + high_nibbles(~negative);
    return Chunk(low, high, unit, -15.0 * unit);
}
