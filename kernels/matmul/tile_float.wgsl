// The tiled product in f32, for any device. A thread sums THREAD_TOKENS × THREAD_ROWS results,
// whose rows are ROW_LANES apart so that neighbouring threads read and write neighbouring rows.

@uses matmul/product, matmul/tile, matmul/weights_in_turn;
@requires const TILE_DEPTH, TILE_ROWS, THREAD_ROWS, TILE_TOKENS, THREAD_TOKENS, MATRICES: u32;
@requires fn x_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn weight_octet(packed: Packed, run: u32, octet: u32) -> mat2x4<f32>;
@requires fn token_at(place: u32) -> u32;
@requires fn emit(index: u32, r0: f32, r1: f32);

const STEP_QUADS = TILE_DEPTH / 4u;
// One quad of padding puts neighbouring rows in different banks.
const PITCH = STEP_QUADS + 1u;
const ROW_LANES = TILE_ROWS / THREAD_ROWS;
const TOKEN_LANES = TILE_TOKENS / THREAD_TOKENS;
const X_LOADS = TILE_TOKENS * STEP_QUADS / THREADS;

var<workgroup> weight_tile: array<vec4<f32>, TILE_ROWS * PITCH>;
var<workgroup> x_tile: array<vec4<f32>, TILE_TOKENS * PITCH>;

var<private> x_rows: array<u32, X_LOADS>;
var<private> x_in_flight: array<vec4<f32>, X_LOADS>;
var<private> sums: array<array<f32, THREAD_ROWS>, THREAD_TOKENS>;

fn loaded_place(i: u32) -> u32 {
    return (i * THREADS + thread) / STEP_QUADS;
}

fn request(step: u32) {
    request_weights(step);
    @unroll for (var i = 0u; i < X_LOADS; i++) {
        x_in_flight[i] = x_quad(x_rows[i], step * TILE_DEPTH + thread % STEP_QUADS * 4u);
    }
}

fn commit(step: u32) {
    @unroll for (var i = 0u; i < WEIGHT_LOADS; i++) {
        if loads_weights(i) {
            let at = loaded_row(i) * PITCH + thread % STEP_RUNS * (RUN / 4u);
            @unroll for (var octet = 0u; octet < RUN / 8u; octet++) {
                let values = weight_octet(weights_in_flight[i], loaded_run(step), octet);
                weight_tile[at + octet * 2u] = select(values[0], vec4(0.0), is_past_the_end(step));
                weight_tile[at + octet * 2u + 1u] = select(values[1], vec4(0.0), is_past_the_end(step));
            }
        }
    }
    @unroll for (var i = 0u; i < X_LOADS; i++) {
        x_tile[loaded_place(i) * PITCH + thread % STEP_QUADS] = x_in_flight[i];
    }
}

fn accumulate() {
    for (var quad = 0u; quad < STEP_QUADS; quad++) {
        var weights: array<vec4<f32>, THREAD_ROWS>;
        @unroll for (var r = 0u; r < THREAD_ROWS; r++) {
            weights[r] = weight_tile[(r * ROW_LANES + thread % ROW_LANES) * PITCH + quad];
        }
        @unroll for (var t = 0u; t < THREAD_TOKENS; t++) {
            let v = x_tile[(t * TOKEN_LANES + thread / ROW_LANES) * PITCH + quad];
            @unroll for (var r = 0u; r < THREAD_ROWS; r++) {
                sums[t][r] = add_dot(sums[t][r], v, weights[r]);
            }
        }
    }
}

fn multiply_tile(first_step: u32, end_step: u32) {
    @unroll for (var i = 0u; i < X_LOADS; i++) {
        x_rows[i] = x_row_at(loaded_place(i));
    }
    request(first_step);
    for (var step = first_step; step < end_step; step++) {
        commit(step);
        workgroupBarrier();
        request(min(step + 1u, end_step - 1u));
        accumulate();
        workgroupBarrier();
    }

    const OWN_ROWS = THREAD_ROWS / MATRICES;
    @unroll for (var t = 0u; t < THREAD_TOKENS; t++) {
        let token = token_at(t * TOKEN_LANES + thread / ROW_LANES);
        @unroll for (var r = 0u; r < OWN_ROWS; r++) {
            let row = first_row + r * ROW_LANES + thread % ROW_LANES;
            if token != NOWHERE && row < OUTPUTS {
                let index = (split * ALL_TOKENS + token) * OUTPUTS + row;
                emit(index, sums[t][r], sums[t][r + THREAD_ROWS - OWN_ROWS]);
            }
        }
    }
}
