// Decodes quants to f16 two at a time, with no conversion instruction.
//
// A byte in the low bits of the f16 128 adds that many eighths to it. Bytes 0 and 2 of a word are
// in place for that, and a shift brings bytes 1 and 3. So each four elements come out in the order
// 0, 2, 1, 3; `stage_halves.wgsl` puts the activations in the same order.
//
// Some formats' scales are eighths of an f16, and would lose bits where they are subnormal. So the
// quants count eighths, and the scale is multiplied by 8.

@uses formats/chunk, matmul/product;
@requires fn weight_decode(packed: Packed, chunk: u32) -> Chunk;

fn decode_pair(bytes: u32, line: vec2<f16>) -> u32 {
    // Flipping the sign bit adds 128.
    let quants = as_halves((bytes & 0x00ff00ffu) ^ 0x58805880u) - 144.0h;
    return as_word(fma(quants, line.xx, line.yy));
}

fn tile_halves(packed: Packed, run: u32, octet: u32, factor: f32) -> vec4<u32> {
    let chunk = weight_decode(packed, run);
    let quants = octet_quants(chunk, octet);
    let line = vec2<f16>(octet_scale_and_bias(chunk, octet) * (vec2(8.0, 1.0) * factor));
    return vec4(
        decode_pair(quants.x, line),
        decode_pair(quants.x >> 8u, line),
        decode_pair(quants.y, line),
        decode_pair(quants.y >> 8u, line),
    );
}

fn as_halves(word: u32) -> vec2<f16> {
    return bitcast<vec2<f16>>(word);
}

fn as_word(halves: vec2<f16>) -> u32 {
    return bitcast<u32>(halves);
}
