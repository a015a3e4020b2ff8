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

fn row_factors_4(row: u32) -> vec4<f32> {
    let samples = min(first_row + row + vec4(0u, 1u, 2u, 3u), vec4(OUTPUTS - 1u)) / positions();
    let images = samples * MATRIX_COUNT + tile_matrix();
    if positions() % 4u == 0u {
        return vec4(image_scale(images.x));
    }
    return vec4(image_scale(images.x), image_scale(images.y), image_scale(images.z), image_scale(images.w));
}
