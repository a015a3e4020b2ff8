// The fast way for `tile_cooperative.wgsl` to get quantized weights: each lane decodes just the
// elements that it holds of a matrix, so they never pass through shared memory.
//
// Vulkan does not say which those are. This is for devices that were found to use this layout:
// of a 16 × 16 right factor, lane 4g + c holds k = 2c, 2c + 1, 2c + 8, 2c + 9 of row g, and then
// the same of row g + 8. Lane c takes chunk c of a step of four, and gives matrix number k the
// chunk's k-th four elements. `stage_halves.wgsl` puts the activations in the matching order.

@uses matmul/chunk_halves, matmul/product, matmul/tile, matmul/tile_cooperative;
@requires const MATRICES: u32;
@requires alias Right;
@requires fn row_factor(row: u32) -> f32;
@intrinsic fn with_element(matrix: Right, index: u32, value: f16) -> Right;

const SHARED_ROWS = 0u;
const WEIGHT_LOADS = 2u * ROW_FRAGMENTS;

var<private> weights_in_use: array<Packed, WEIGHT_LOADS>;

fn loaded_row(i: u32) -> u32 {
    return fragment_row(i / 2u) + i % 2u * 8u + thread % SUBGROUP / 4u;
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
    let words = select(vec4(upper.xy, lower.xy), vec4(upper.zw, lower.zw), k % 2u == 1u);
    var matrix: Right;
    matrix = with_element(with_element(matrix, 0u, as_halves(words.x).x), 1u, as_halves(words.x).y);
    matrix = with_element(with_element(matrix, 2u, as_halves(words.y).x), 3u, as_halves(words.y).y);
    matrix = with_element(with_element(matrix, 4u, as_halves(words.z).x), 5u, as_halves(words.z).y);
    matrix = with_element(with_element(matrix, 6u, as_halves(words.w).x), 7u, as_halves(words.w).y);
    return matrix;
}
