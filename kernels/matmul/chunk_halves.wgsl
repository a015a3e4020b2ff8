// Decodes quants to f16 two at a time, with no conversion instruction: an `eighths_from_*.wgsl` puts
// their bits into the mantissa of a constant. Bytes 0 and 2 of a word are in place for that, and a
// shift brings bytes 1 and 3. So each four elements come out in the order 0, 2, 1, 3, and the
// activations are staged in the same order.
//
// Some formats' scales are eighths of an f16, and would lose bits where they are subnormal. So the
// quants count eighths, and the scale is multiplied by 8.

@uses common/matrices, formats/chunk, matmul/product;
@requires fn weight_decode(packed: Packed, chunk: u32) -> Chunk;
@requires fn quant_words(packed: Packed, chunk: Chunk, octet: u32) -> vec2<u32>;
@requires fn eighths_line(packed: Packed, run: u32, octet: u32, factor: f32) -> vec2<f16>;
@requires fn eighths(word: u32, octet: u32) -> vec2<f16>;

// The same bits, in a register. NVIDIA's cores then mask and merge in one instruction, which has
// room for only one constant.
fn in_register(bits: u32) -> u32 {
    return bits - (opaque_zero() & thread);
}

fn tile_halves(packed: Packed, run: u32, octet: u32, factor: f32) -> vec4<u32> {
    return halves_on_line(packed, run, octet, eighths_line(packed, run, octet, factor));
}

// `line` is the scale and the bias that turn the octet's eighths into weights.
fn halves_on_line(packed: Packed, run: u32, octet: u32, line: vec2<f16>) -> vec4<u32> {
    let words = quant_words(packed, weight_decode(packed, run), octet);
    return vec4(
        as_word(fma(eighths(words.x, octet), line.xx, line.yy)),
        as_word(fma(eighths(words.x >> 8u, octet), line.xx, line.yy)),
        as_word(fma(eighths(words.y, octet), line.xx, line.yy)),
        as_word(fma(eighths(words.y >> 8u, octet), line.xx, line.yy)),
    );
}
