// The fast way for `tile_cooperative.wgsl` to get its results: each lane takes those that it holds.
// With no barrier between patches, the epilogue's loads of several can be in flight together.

@uses common/known_layout, matmul/tile_cooperative;
@requires alias Sums;

const PATCH_SIZE = 0u;

// The line of a matrix that a row of weights goes into. This order makes a lane's four sums for a
// token those of consecutive rows.
fn line_of(row: u32) -> u32 {
    return row / 16u * 16u + row % 16u / 4u * 2u + row % 2u + row / 2u % 2u * 8u;
}

fn lane_results(first: Sums, second: Sums) -> LaneResults {
    let firsts = rows_of(first);
    let seconds = rows_of(second);
    return LaneResults(mat2x4(firsts[0], seconds[0]), mat2x4(firsts[1], seconds[1]));
}
