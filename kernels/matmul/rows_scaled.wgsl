// For weights whose scales can be far outside f16's range. Each of the tile's rows is multiplied by
// the power of two that brings its largest scale to 2^11, and its sums are divided by it. Scales
// down to 2^-35 of the largest stay exact.

@uses matmul/product, matmul/tile;
@requires const TILE_ROWS: u32;
@requires fn tile_matrix() -> u32;
@requires fn largest_scale(which: u32, start: u32) -> f32;

var<workgroup> row_factors: array<f32, TILE_ROWS>;

fn find_row_factors() {
    for (var row = thread; row < TILE_ROWS; row += THREADS) {
        let start = weights_start(row / OUT_ROWS, tile_matrix(), first_row + row % OUT_ROWS);
        row_factors[row] = half_range_factor(largest_scale(row / OUT_ROWS, start)) / 8.0;
    }
    workgroupBarrier();
}

fn row_factor(row: u32) -> f32 {
    return row_factors[row];
}

// Of four rows.
fn inverse_row_factors(row: u32) -> vec4<f32> {
    return 1.0 / vec4(row_factors[row], row_factors[row + 1u], row_factors[row + 2u], row_factors[row + 3u]);
}
