// Cooperative matrices: `Left` and `Right` are f16 factors, and `Sums` is f32.
//
// A factor is loaded through `vec4<f32>`, 16 bytes at a time, as in
// `left_from_bits(coopLoadT<LeftBits>(&tile[at], pitch))`. The pitch counts those vectors.

@requires alias LeftBits, Left, RightBits, Right;
@intrinsic fn left_from_bits(load: LeftBits) -> Left;
@intrinsic fn right_from_bits(load: RightBits) -> Right;

fn as_halves(word: u32) -> vec2<f16> {
    return bitcast<vec2<f16>>(word);
}

fn as_word(halves: vec2<f16>) -> u32 {
    return bitcast<u32>(halves);
}
