// The staged input of `patches.wgsl` in f16.

@uses conv/sweep, matmul/product, matmul/tile, matmul/tiles_in_order;
@requires var staged_quads: array<vec4<u32>>;
@requires fn image_scale(image: u32) -> f32;

alias weight_Packed = vec4<u32>;

fn staged_octet(index: u32) -> weight_Packed {
    return staged_quads[index];
}

// The filters are staged as they are, and the rows of the patches carry their image's scale.

fn x_factors(row: u32) -> f32 {
    return 1.0;
}

fn find_row_factors() {}

fn row_factor(row: u32) -> f32 {
    return 1.0;
}

fn inverse_row_factors(row: u32) -> vec4<f32> {
    let rows = min(first_row + row + vec4(0u, 1u, 2u, 3u), vec4(OUTPUTS - 1u));
    let samples = select(rows / positions(), vec4(0u), OUTPUTS == positions());
    // Four rows lie in one sample wherever that has whole quads.
    let images = select(samples, samples.xxxx, positions() % 4u == 0u) * MATRIX_COUNT + tile_matrix();
    let scales = vec4(image_scale(images.x), image_scale(images.y), image_scale(images.z), image_scale(images.w));
    // The inverse of a power of two.
    return bitcast<vec4<f32>>(0x7f000000u - bitcast<vec4<u32>>(scales));
}
