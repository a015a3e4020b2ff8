// For `chunk_halves.wgsl`: quants that are plain nibbles, taken where they lie. That is less than
// half the work of making bytes of them first.

@uses common/matrices, formats/chunk, matmul/chunk_halves, matmul/product;

fn quant_words(packed: Packed, chunk: Chunk, octet: u32) -> vec2<u32> {
    return select(packed.nibbles.xy, packed.nibbles.zw, octet % 2u == 1u);
}

// A low nibble counts eighths in the f16 128, and a high one in the f16 8.
fn eighths(word: u32, octet: u32) -> vec2<f16> {
    let low = as_halves((word & 0x000f000fu) | in_register(0x58005800u)) - 128.0h;
    let high = as_halves((word & 0x00f000f0u) | in_register(0x48004800u)) - 8.0h;
    return select(low, high, octet >= 2u);
}
