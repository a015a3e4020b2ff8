// The fast way for `tile_cooperative.wgsl` to get quantized weights: each lane decodes just the
// elements that it holds of a matrix, so they never pass through shared memory.
//
// A step is one or two PASSES over four chunks. Lane c of a row takes chunk c of a pass, and gives
// matrix number k the chunk's k-th four elements.
// `stage_halves.wgsl` puts the activations in the matching order.

@uses common/known_layout, common/matrices, matmul/chunk_halves, matmul/product, matmul/tile;
@uses matmul/tile_cooperative;
@requires const MATRICES, TILE_DEPTH: u32;
@requires alias Right;
@requires fn eighths_line(packed: Packed, run: u32, octet: u32, factor: f32) -> vec2<f16>;
@requires fn row_factor(row: u32) -> f32;

const SHARED_ROWS = 0u;
const PASSES = TILE_DEPTH / 128u;
const WEIGHT_LOADS = 2u * ROW_FRAGMENTS * PASSES;

var<private> weights_in_use: array<Packed, WEIGHT_LOADS>;
// For each half of their chunks, its `eighths_line` as two f16.
var<private> lines: array<vec2<u32>, WEIGHT_LOADS>;

// The rows that `results_in_registers.wgsl` wants in the lane's two lines.
fn loaded_output(i: u32) -> u32 {
    let row = i / PASSES;
    return fragment_output(row / 2u) + lane_line() / 2u * 4u + lane_line() % 2u + row % 2u * 2u;
}

fn loaded_row(i: u32) -> u32 {
    return loaded_matrix(i) * OUT_ROWS + loaded_output(i);
}

fn loaded_matrix(i: u32) -> u32 {
    return i / PASSES / 2u % MATRICES;
}

fn run_in_step(i: u32) -> u32 {
    return (i % PASSES * 4u) | lane_pair();
}

fn octet_at(column: u32) -> u32 {
    return column;
}

fn commit_weights(step: u32, buffer: u32) {
    weights_in_use = weights_in_flight;
    @unroll for (var i = 0u; i < WEIGHT_LOADS; i++) {
        let factor = row_factor(loaded_row(i));
        let low = eighths_line(weights_in_use[i], loaded_run(step, i), 0u, factor);
        let high = eighths_line(weights_in_use[i], loaded_run(step, i), 2u, factor);
        lines[i] = vec2(as_word(low), as_word(high));
    }
}

fn loaded_halves(step: u32, i: u32, octet: u32) -> vec4<u32> {
    return halves_on_line(weights_in_use[i], loaded_run(step, i), octet, as_halves(lines[i][octet / 2u]));
}

fn weight_fragment(step: u32, buffer: u32, r: u32, k: u32) -> Right {
    let upper = loaded_halves(step, 2u * r * PASSES + k / 8u, k % 8u / 2u);
    let lower = loaded_halves(step, (2u * r + 1u) * PASSES + k / 8u, k % 8u / 2u);
    return right_of(select(vec4(upper.xy, lower.xy), vec4(upper.zw, lower.zw), k % 2u == 1u));
}
