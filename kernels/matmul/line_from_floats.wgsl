// For `chunk_halves.wgsl`: the scale and the bias of any format, as its decoder gives them.

@uses formats/chunk, matmul/product;
@requires fn weight_decode(packed: Packed, chunk: u32) -> Chunk;

fn eighths_line(packed: Packed, run: u32, octet: u32, factor: f32) -> vec2<f16> {
    return vec2<f16>(octet_scale_and_bias(weight_decode(packed, run), octet) * (vec2(8.0, 1.0) * factor));
}
