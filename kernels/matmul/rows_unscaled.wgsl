// In place of `rows_scaled.wgsl`, for weights whose scales are f16 or multiples of one.

fn find_row_factors() {}

fn row_factor(row: u32) -> f32 {
    return 1.0;
}

fn inverse_row_factors(row: u32) -> vec4<f32> {
    return vec4(1.0);
}
