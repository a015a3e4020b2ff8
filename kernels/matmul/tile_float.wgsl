// The tiled product in f32, for any device. Shared memory has a line for each k: the tile's weights,
// then its activations. So a thread's sums grow by the outer product of a few quads, which takes few
// registers, and lets a compiler keep each sum in another bank than its factors. The rows of
// two matrices alternate in a line.

@uses matmul/product, matmul/tile, matmul/tile_threads, matmul/weights_in_turn;
@requires const TILE_DEPTH, TILE_ROWS, THREAD_ROWS, TILE_TOKENS, THREAD_TOKENS, MATRICES: u32;
@requires const SAVES_REGISTERS, IS_SOFTWARE: bool;
@requires alias QuadArgs;
@requires override x_ROW: u32;
@requires fn x_4(index: u32) -> vec4<f32>;
@requires fn x_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn weight_octet(packed: Packed, run: u32, octet: u32) -> mat2x4<f32>;
@requires fn has_token(place: u32) -> bool;
@requires fn emit(index: u32, r0: f32, r1: f32);
@requires fn fetch_quad_args(row: u32, column: u32) -> QuadArgs;
@requires fn finish_quad(args: QuadArgs, r0: vec4<f32>, r1: vec4<f32>);

const STEP_OCTETS = TILE_DEPTH / 8u;
const X_LOADS = (TILE_TOKENS * STEP_OCTETS + THREADS - 1u) / THREADS;
const ROW_QUADS = THREAD_ROWS / 4u;
const TOKEN_QUADS = THREAD_TOKENS / 4u;
const PITCH = (TILE_ROWS + TILE_TOKENS) / 4u;
// Each octet's lines are shifted, so that threads with different octets store to different banks.
const OCTET_PITCH = 8u * PITCH + 8u / STEP_OCTETS;

var<workgroup> tiles: array<vec4<f32>, STEP_OCTETS * OCTET_PITCH>;

var<private> x_in_flight: array<mat2x4<f32>, X_LOADS>;
var<private> sums: array<array<vec4<f32>, ROW_QUADS>, THREAD_TOKENS>;

// Which quad of the tile's weight rows is a thread's number `q`, and which of its tokens. NVIDIA's
// shared memory is twice as fast where each two neighbours, or second neighbours, read the same.
fn row_quad(q: u32) -> u32 {
    return q * ROW_LANES + thread / 2u % ROW_LANES;
}

fn token_quad(q: u32) -> u32 {
    return q * TOKEN_LANES + thread / 2u / ROW_LANES * 2u + thread % 2u;
}

fn loaded_place(i: u32) -> u32 {
    return i * (THREADS / STEP_OCTETS) + thread / STEP_OCTETS;
}

fn request_x(step: u32) {
    let column = step * TILE_DEPTH + thread % STEP_OCTETS * 8u;
    @unroll for (var i = 0u; i < X_LOADS; i++) {
        if DEPTH % TILE_DEPTH == 0u {
            let index = x_rows[i] * x_ROW + column;
            x_in_flight[i] = mat2x4(x_4(index), x_4(index + 4u));
        } else {
            x_in_flight[i] = mat2x4(x_quad(x_rows[i], column), x_quad(x_rows[i], column + 4u));
        }
    }
}

// `place` counts the elements of a line.
fn store_octet(octet: u32, place: u32, values: mat2x4<f32>) {
    var each = values;
    let start = octet * OCTET_PITCH + place / 4u;
    @unroll for (var k = 0u; k < 8u; k++) {
        tiles[start + k * PITCH][place % 4u] = each[k / 4u][k % 4u];
    }
}

fn commit(step: u32) {
    @unroll for (var i = 0u; i < WEIGHT_LOADS; i++) {
        if loads_weights(i) {
            @unroll for (var octet = 0u; octet < RUN / 8u; octet++) {
                let values = weight_octet(weights_in_flight[i], loaded_run(step, i), octet);
                let is_past = is_past_the_end(step, i);
                let kept = mat2x4(select(values[0], vec4(0.0), is_past), select(values[1], vec4(0.0), is_past));
                store_octet(run_in_step(i) * (RUN / 8u) + octet, loaded_output(i) * MATRICES + loaded_matrix(i), kept);
            }
        }
    }
    @unroll for (var i = 0u; i < X_LOADS; i++) {
        if (i + 1u) * THREADS <= TILE_TOKENS * STEP_OCTETS || loaded_place(i) < TILE_TOKENS {
            store_octet(thread % STEP_OCTETS, TILE_ROWS + loaded_place(i), x_in_flight[i]);
        }
    }
}

fn accumulate() {
    // Unrolled steps take more registers, and a software driver long to build.
    if SAVES_REGISTERS || IS_SOFTWARE {
        for (var k = 0u; k < rolled(TILE_DEPTH); k += 2u) {
            let start = k / 8u * OCTET_PITCH + k % 8u * PITCH;
            add_line(start);
            add_line(start + PITCH);
        }
        return;
    }
    // Drivers do not unroll a loop as long as this would be.
    add_octet(0u);
    add_octet(1u);
    if STEP_OCTETS == 4u {
        add_octet(2u);
        add_octet(3u);
    }
}

fn add_octet(octet: u32) {
    @unroll for (var k = 0u; k < 8u; k++) {
        add_line(octet * OCTET_PITCH + k * PITCH);
    }
}

fn add_line(start: u32) {
    var weights: array<vec4<f32>, ROW_QUADS>;
    @unroll for (var r = 0u; r < ROW_QUADS; r++) {
        weights[r] = tiles[start + row_quad(r)];
    }
    @unroll for (var q = 0u; q < TOKEN_QUADS; q++) {
        var x = tiles[start + TILE_ROWS / 4u + token_quad(q)];
        @unroll for (var i = 0u; i < 4u * ROW_QUADS; i++) {
            // Going back and forth, each product shares a factor with the one before.
            let t = i / ROW_QUADS;
            let r = select(i % ROW_QUADS, ROW_QUADS - 1u - i % ROW_QUADS, t % 2u == 1u);
            sums[q * 4u + t][r] = fma(vec4(x[t]), weights[r], sums[q * 4u + t][r]);
        }
    }
}

fn emit_tile() {
    @unroll for (var q = 0u; q < TOKEN_QUADS; q++) {
        if MATRICES == 1u {
            emit_quads(q);
        } else {
            emit_pairs(q);
        }
    }
}

// The epilogue's loads have no condition, so that those of four tokens are in flight together.
fn emit_quads(q: u32) {
    var args: array<QuadArgs, 4u * ROW_QUADS>;
    @unroll for (var i = 0u; i < 4u * ROW_QUADS; i++) {
        let row = first_row + row_quad(i % ROW_QUADS) * 4u;
        let token = token_or_first(token_quad(q) * 4u + i / ROW_QUADS);
        args[i] = fetch_quad_args(split * ALL_TOKENS + token, select(first_row, row, has_row(row)) - FIRST_ROW);
    }
    @unroll for (var i = 0u; i < 4u * ROW_QUADS; i++) {
        let results = sums[q * 4u + i / ROW_QUADS][i % ROW_QUADS];
        if has_token(token_quad(q) * 4u + i / ROW_QUADS) && has_row(first_row + row_quad(i % ROW_QUADS) * 4u) {
            finish_quad(args[i], results, results);
        }
    }
}

// With two matrices, a quad of sums makes two results.
fn emit_pairs(q: u32) {
    @unroll for (var i = 0u; i < 8u * ROW_QUADS; i++) {
        let t = i / 2u / ROW_QUADS;
        let r = i / 2u % ROW_QUADS;
        let place = token_quad(q) * 4u + t;
        let row = first_row + row_quad(r) * 2u + i % 2u;
        let pair = select(sums[q * 4u + t][r].xy, sums[q * 4u + t][r].zw, i % 2u == 1u);
        if has_token(place) && has_row(row) {
            let start = (split * ALL_TOKENS + token_or_first(place)) * (OUTPUTS - FIRST_ROW);
            emit(start + row - FIRST_ROW, pair.x, pair.y);
        }
    }
}

fn has_row(row: u32) -> bool {
    return OUTPUTS % OUT_ROWS == 0u || row < OUTPUTS;
}
