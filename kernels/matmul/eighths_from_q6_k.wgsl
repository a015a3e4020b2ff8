// For `chunk_halves.wgsl`: the quants of Q6_K less their 32, and their scales with a factor of 1. As
// `line_from_header.wgsl` does, it multiplies f16 that may be subnormal.

@uses common/matrices, formats/chunk, matmul/chunk_halves, matmul/product;

// The mask in `eighths` clears the bits above a quant, so its two parts need no masks of their own.
fn quant_words(packed: Packed, chunk: Chunk, octet: u32) -> vec2<u32> {
    let is_odd = octet % 2u == 1u;
    let nibbles = select(packed.nibbles.xy, packed.nibbles.zw, is_odd) >> vec2(octet / 2u * 4u);
    let bits = select(packed.top_bits.x, packed.top_bits.y, octet >= 2u);
    let tops = select(vec2(bits << 4u, bits << 2u), vec2(bits, bits >> 2u), is_odd);
    let mask = vec2(in_register(0x0f0f0f0fu));
    return (nibbles & mask) | (tops & ~mask);
}

fn eighths(word: u32, octet: u32) -> vec2<f16> {
    return as_halves((word & 0x003f003fu) | in_register(0x58005800u)) - 132.0h;
}

fn eighths_line(packed: Packed, run: u32, octet: u32, factor: f32) -> vec2<f16> {
    let bytes = packed.scales >> (run % 2u * 16u);
    let spread = (bytes & 0xffffu) | ((bytes >> 8u) << 16u);
    // A signed byte in the low bits of the f16 1024, with its sign flipped, adds itself and 128.
    let integers = as_halves((spread & 0x00ff00ffu) ^ in_register(0x64806480u));
    let d = as_halves(packed.factors >> (run / 8u % 2u * 16u)).x;
    let scales = d * fma(integers, vec2(8.0h), vec2(-9216.0h));
    return vec2(select(scales.x, scales.y, octet >= 2u), 0.0h);
}
