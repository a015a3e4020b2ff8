// Cooperative matrices, element by element. Vulkan does not say which elements a lane holds, so
// this is for devices that were found to spread a 16 × 16 matrix over 32 lanes as follows. Lane
// 4g + c holds elements 2c, 2c + 1, 2c + 8 and 2c + 9 of line g, and then the same of line g + 8.
// A line is a column of `Right`, and a row of the others.

@uses common/matrices;
@requires alias Left, Right, Sums;
@intrinsic fn with_left(matrix: Left, index: u32, value: f16) -> Left;
@intrinsic fn with_right(matrix: Right, index: u32, value: f16) -> Right;
@intrinsic fn with_sum(matrix: Sums, index: u32, value: f32) -> Sums;
@intrinsic fn sum_at(matrix: Sums, index: u32) -> f32;

// The lane's g and its c.
fn lane_line() -> u32 {
    return thread % 32u / 4u;
}

fn lane_pair() -> u32 {
    return thread % 4u;
}

fn left_of(pairs: vec4<u32>) -> Left {
    var matrix: Left;
    matrix = with_left(with_left(matrix, 0u, as_halves(pairs.x).x), 1u, as_halves(pairs.x).y);
    matrix = with_left(with_left(matrix, 2u, as_halves(pairs.y).x), 3u, as_halves(pairs.y).y);
    matrix = with_left(with_left(matrix, 4u, as_halves(pairs.z).x), 5u, as_halves(pairs.z).y);
    return with_left(with_left(matrix, 6u, as_halves(pairs.w).x), 7u, as_halves(pairs.w).y);
}

fn right_of(pairs: vec4<u32>) -> Right {
    var matrix: Right;
    matrix = with_right(with_right(matrix, 0u, as_halves(pairs.x).x), 1u, as_halves(pairs.x).y);
    matrix = with_right(with_right(matrix, 2u, as_halves(pairs.y).x), 3u, as_halves(pairs.y).y);
    matrix = with_right(with_right(matrix, 4u, as_halves(pairs.z).x), 5u, as_halves(pairs.z).y);
    return with_right(with_right(matrix, 6u, as_halves(pairs.w).x), 7u, as_halves(pairs.w).y);
}

// The lane's four sums of row g, and those of row g + 8.
fn rows_of(sums: Sums) -> mat2x4<f32> {
    return mat2x4(
        vec4(sum_at(sums, 0u), sum_at(sums, 1u), sum_at(sums, 2u), sum_at(sums, 3u)),
        vec4(sum_at(sums, 4u), sum_at(sums, 5u), sum_at(sums, 6u), sum_at(sums, 7u)),
    );
}

fn sums_of(rows: mat2x4<f32>) -> Sums {
    var matrix: Sums;
    matrix = with_sum(with_sum(matrix, 0u, rows[0].x), 1u, rows[0].y);
    matrix = with_sum(with_sum(matrix, 2u, rows[0].z), 3u, rows[0].w);
    matrix = with_sum(with_sum(matrix, 4u, rows[1].x), 5u, rows[1].y);
    return with_sum(with_sum(matrix, 6u, rows[1].z), 7u, rows[1].w);
}
