// What IQ1, IQ2 and IQ3 share. An index into a grid chooses the magnitudes of 4 or 8 elements.
// `src/compiler/lower/formats.rs` packs the grids' entries into words.

@uses formats/chunk;

// Four indices of `bits` bits lie end to end in `word`, and on in the low bits of `rest`.
fn four_indices(word: u32, rest: u32, bits: u32) -> vec4<u32> {
    let last = (word >> (3u * bits)) | (rest << (32u - 3u * bits));
    return vec4(word, word >> bits, word >> (2u * bits), last) & vec4((1u << bits) - 1u);
}

// Scales are odd multiples of a unit.
fn odd_multiples(unit: f32, scales: vec2<u32>) -> vec2<f32> {
    return unit * vec2<f32>(2u * scales + 1u);
}

// Bit g + 4h of byte b of `signs` belongs to element 8g + 4h + b. No magnitude is zero, so
// negating a byte never carries into the next.
fn with_signs(magnitudes: vec4<u32>, signs: u32) -> vec4<u32> {
    let negative = (vec4(signs) >> vec4(0u, 4u, 1u, 5u)) & vec4(0x01010101u);
    return (magnitudes ^ (negative * 255u)) + negative;
}

fn signed_chunk(low: vec4<u32>, high: vec4<u32>, signs: u32, scale: vec2<f32>) -> Chunk {
    return Chunk(with_signs(low, signs), with_signs(high, signs >> 2u), scale, vec2(0.0));
}

// Replaces the top four bits with the signs that make the number of negatives in each 8 even.
fn even_signs(stored: u32) -> u32 {
    var parity = stored ^ (stored << 16u);
    parity ^= parity << 8u;
    parity ^= parity << 4u;
    return stored ^ (parity & 0xf0000000u);
}

// An entry of IQ1 or IQ2 has its second four elements two bits above its first.
fn two_octets(entries: vec2<u32>, mask: u32) -> vec4<u32> {
    return (entries.xxyy >> vec4(0u, 2u, 0u, 2u)) & vec4(mask);
}

fn iq2_chunk(entries: vec4<u32>, signs: u32, d: f32, scales: vec2<u32>) -> Chunk {
    let low = two_octets(entries.xy, 0x33333333u) | vec4(0x08080808u);
    let high = two_octets(entries.zw, 0x33333333u) | vec4(0x08080808u);
    return signed_chunk(low, high, signs, odd_multiples(d / 8.0, scales));
}

// A word of IQ1's grid holds two entries. Bits 8 to 11 of a chunk's code choose between them.
fn iq1_entries(words: vec4<u32>, code: u32) -> vec4<u32> {
    return words >> ((vec4(code) >> vec4(6u, 7u, 8u, 9u)) & vec4(4u));
}
