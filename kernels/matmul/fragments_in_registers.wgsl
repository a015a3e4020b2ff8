// The fast way for `tile_cooperative.wgsl` to get quantized weights: each lane decodes just the
// elements that it holds of a matrix, so they never pass through shared memory.
//
// Lane c of a row takes chunk c of a step of four, and gives matrix number k the chunk's k-th four
// elements. `stage_halves.wgsl` puts the activations in the matching order.

@uses common/known_layout, matmul/chunk_halves, matmul/product, matmul/tile;
@uses matmul/tile_cooperative;
@requires const MATRICES: u32;
@requires alias Right, Sums;
@requires fn row_factor(row: u32) -> f32;

const SHARED_ROWS = 0u;
const PATCH_SIZE = 0u;
const WEIGHT_LOADS = 2u * ROW_FRAGMENTS;

var<private> weights_in_use: array<Packed, WEIGHT_LOADS>;

// The order of a fragment's rows makes a lane's four sums for a token those of consecutive rows.
fn loaded_output(i: u32) -> u32 {
    return fragment_output(i / 2u) + lane_line() / 2u * 4u + lane_line() % 2u + i % 2u * 2u;
}

fn loaded_row(i: u32) -> u32 {
    return loaded_matrix(i) * OUT_ROWS + loaded_output(i);
}

fn loaded_matrix(i: u32) -> u32 {
    return i / 2u % MATRICES;
}

fn octet_at(column: u32) -> u32 {
    return column;
}

fn commit_weights(step: u32, buffer: u32) {
    weights_in_use = weights_in_flight;
}

fn weight_fragment(step: u32, buffer: u32, r: u32, k: u32) -> Right {
    let factors = vec2(row_factor(loaded_row(2u * r)), row_factor(loaded_row(2u * r + 1u)));
    let upper = tile_halves(weights_in_use[2u * r], loaded_run(step), k / 2u, factors.x);
    let lower = tile_halves(weights_in_use[2u * r + 1u], loaded_run(step), k / 2u, factors.y);
    return right_of(select(vec4(upper.xy, lower.xy), vec4(upper.zw, lower.zw), k % 2u == 1u));
}

fn lane_results(first: Sums, second: Sums) -> LaneResults {
    let firsts = rows_of(first);
    let seconds = rows_of(second);
    return LaneResults(mat2x4(firsts[0], seconds[0]), mat2x4(firsts[1], seconds[1]));
}
