// What the tiled kernels share. A workgroup computes TILE_TOKENS × OUT_ROWS results, in steps of
// TILE_DEPTH along k. Each step's weights are decoded while the next step's loads are in flight.
// With SPLITS > 1 a workgroup takes only a part of k, and the parts are stored one after another
// for `sum_splits.wgsl`.

@uses matmul/product;
@requires const TILE_ROWS, MATRICES, TILE_DEPTH, WEIGHT_LOADS: u32;
@requires fn has_token(place: u32) -> bool;
@requires fn token_at(place: u32) -> u32;
@requires fn tile_matrix() -> u32;
@requires fn loaded_matrix, loaded_output, run_in_step(i: u32) -> u32;
@requires fn multiply_tile(first_step: u32, end_step: u32);

@varying override TOKEN_TILES: u32;
@varying override ALL_TOKENS: u32;
@varying override SPLITS: u32;
// The rows before these are another launch's. Results are stored as if there were no others.
@varying override FIRST_ROW: u32;
@varying override LAUNCH_ROWS: u32;

// The tile's weight rows are OUT_ROWS of the first matrix, then as many of the second.
const OUT_ROWS = TILE_ROWS / MATRICES;
const STEP_RUNS = TILE_DEPTH / RUN;

var<private> token_tile: u32;
var<private> first_row: u32;
var<private> split: u32;
var<private> weight_starts: array<u32, WEIGHT_LOADS>;
var<private> weights_in_flight: array<Packed, WEIGHT_LOADS>;

fn run(group: u32) {
    let row_tiles = div_ceil(LAUNCH_ROWS, OUT_ROWS);
    // Neighbouring workgroups share weights, which are then read from memory only once.
    token_tile = group % TOKEN_TILES;
    first_row = FIRST_ROW + group / TOKEN_TILES % row_tiles * OUT_ROWS;
    split = group / TOKEN_TILES / row_tiles;
    if !has_token(0u) {
        return;
    }
    let id = tile_matrix();
    @unroll for (var i = 0u; i < WEIGHT_LOADS; i++) {
        weight_starts[i] = tile_row_start(loaded_matrix(i), id, first_row + loaded_output(i), OUT_ROWS);
    }
    let steps = select(0u, div_ceil(DEPTH, TILE_DEPTH), id < MATRIX_COUNT);
    multiply_tile(steps * split / SPLITS, steps * (split + 1u) / SPLITS);
}

// Past the end of k the last run is loaded again. The activations are zero there, but a float
// weight may be infinite, so it must become zero too.
fn loaded_run(step: u32, i: u32) -> u32 {
    let run = (step * STEP_RUNS) | run_in_step(i);
    return select(min(run, row_runs() - 1u), run, DEPTH % TILE_DEPTH == 0u);
}

fn is_past_the_end(step: u32, i: u32) -> bool {
    return DEPTH % TILE_DEPTH != 0u && step * STEP_RUNS + run_in_step(i) >= row_runs();
}

// Loads are never skipped, not even after the last step: a driver waits for a conditional load
// where the branches meet.
fn request_weights(step: u32) {
    @unroll for (var i = 0u; i < WEIGHT_LOADS; i++) {
        weights_in_flight[i] = fetch_weights(loaded_matrix(i), weight_starts[i], loaded_run(step, i));
    }
}

// An empty place in the tile repeats its first token.
fn token_or_first(place: u32) -> u32 {
    return select(token_at(0u), token_at(place), has_token(place));
}

fn x_row_at(place: u32) -> u32 {
    return token_or_first(place) / X_SHARE;
}
