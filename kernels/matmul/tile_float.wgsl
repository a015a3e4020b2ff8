// The tiled product in f32, for any device.

@uses matmul/product, matmul/tile, matmul/tile_threads, matmul/weights_in_turn;
@requires const TILE_DEPTH, TILE_ROWS, THREAD_ROWS, TILE_TOKENS, THREAD_TOKENS: u32;
@requires fn x_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn weight_octet(packed: Packed, run: u32, octet: u32) -> mat2x4<f32>;

const STEP_QUADS = TILE_DEPTH / 4u;
// One quad of padding puts neighbouring rows in different banks.
const PITCH = STEP_QUADS + 1u;
const X_LOADS = TILE_TOKENS * STEP_QUADS / THREADS;

var<workgroup> weight_tile: array<vec4<f32>, TILE_ROWS * PITCH>;
var<workgroup> x_tile: array<vec4<f32>, TILE_TOKENS * PITCH>;

var<private> x_in_flight: array<vec4<f32>, X_LOADS>;

fn loaded_place(i: u32) -> u32 {
    return (i * THREADS + thread) / STEP_QUADS;
}

fn request_x(step: u32) {
    @unroll for (var i = 0u; i < X_LOADS; i++) {
        x_in_flight[i] = x_quad(x_rows[i], step * TILE_DEPTH + thread % STEP_QUADS * 4u);
    }
}

fn commit(step: u32) {
    @unroll for (var i = 0u; i < WEIGHT_LOADS; i++) {
        if loads_weights(i) {
            let at = loaded_row(i) * PITCH + thread % STEP_RUNS * (RUN / 4u);
            @unroll for (var octet = 0u; octet < RUN / 8u; octet++) {
                let values = weight_octet(weights_in_flight[i], loaded_run(step, i), octet);
                weight_tile[at + octet * 2u] = select(values[0], vec4(0.0), is_past_the_end(step, i));
                weight_tile[at + octet * 2u + 1u] = select(values[1], vec4(0.0), is_past_the_end(step, i));
            }
        }
    }
    @unroll for (var i = 0u; i < X_LOADS; i++) {
        x_tile[loaded_place(i) * PITCH + thread % STEP_QUADS] = x_in_flight[i];
    }
}

fn accumulate() {
    for (var quad = 0u; quad < rolled(STEP_QUADS); quad++) {
        var weights: array<vec4<f32>, THREAD_ROWS>;
        @unroll for (var r = 0u; r < THREAD_ROWS; r++) {
            weights[r] = weight_tile[own_row(r) * PITCH + quad];
        }
        @unroll for (var t = 0u; t < THREAD_TOKENS; t++) {
            let v = x_tile[own_place(t) * PITCH + quad];
            @unroll for (var r = 0u; r < THREAD_ROWS; r++) {
                sums[t][r] = add_dot(sums[t][r], v, weights[r]);
            }
        }
    }
}
