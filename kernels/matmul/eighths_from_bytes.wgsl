// For `chunk_halves.wgsl`: the quants of any format, as its decoder gives them.

@uses common/matrices, formats/chunk, matmul/chunk_halves, matmul/product;

fn quant_words(packed: Packed, chunk: Chunk, octet: u32) -> vec2<u32> {
    return octet_quants(chunk, octet);
}

// A byte in the low bits of the f16 128 adds that many eighths to it. Flipping its sign adds 16.
fn eighths(word: u32, octet: u32) -> vec2<f16> {
    return as_halves((word & 0x00ff00ffu) ^ in_register(0x58805880u)) - 144.0h;
}
