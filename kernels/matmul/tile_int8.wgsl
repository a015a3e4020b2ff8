// The tiled product by packed integer dot products. `stage_bytes.wgsl` has already rounded the
// activations. Both tiles hold three quads for each chunk: its two halves of bytes, and its scales.

@uses formats/chunk, matmul/bytes, matmul/product, matmul/tile, matmul/tile_threads;
@uses matmul/weights_in_turn;
@requires const TILE_ROWS, THREAD_ROWS, TILE_TOKENS, THREAD_TOKENS, MATRICES: u32;
@requires alias Args;
@requires var x_quads: array<vec4<u32>>;
@requires fn weight_decode(packed: Packed, chunk: u32) -> Chunk;
@requires fn has_token(place: u32) -> bool;
@requires fn fetch_args(index: u32) -> Args;
@requires fn finish(args: Args, r0: f32, r1: f32);

@varying override X_PITCH: u32; // quads in a staged row
// Whether both halves of a chunk of weights have the same scale and bias.
override HAS_ONE_SCALE: bool;

const STEP_QUADS = 3u * STEP_RUNS;
// An odd pitch puts neighbouring rows in different banks.
const PITCH = STEP_QUADS | 1u;
const X_LOADS = (TILE_TOKENS * STEP_QUADS + THREADS - 1u) / THREADS;

var<workgroup> weight_tile: array<vec4<u32>, TILE_ROWS * PITCH>;
var<workgroup> x_tile: array<vec4<u32>, TILE_TOKENS * PITCH>;

var<private> x_in_flight: array<vec4<u32>, X_LOADS>;
var<private> sums: array<array<f32, THREAD_ROWS>, THREAD_TOKENS>;

// Among the tile's weight rows, and among its tokens. Neighbouring threads have neighbouring rows.
fn own_row(r: u32) -> u32 {
    return r * ROW_LANES + thread % ROW_LANES;
}

fn own_place(t: u32) -> u32 {
    return t * TOKEN_LANES + thread / ROW_LANES;
}

fn loaded_place(i: u32) -> u32 {
    return (i * THREADS + thread) / STEP_QUADS;
}

fn loaded_quad(i: u32) -> u32 {
    return (i * THREADS + thread) % STEP_QUADS;
}

fn request_x(step: u32) {
    @unroll for (var i = 0u; i < X_LOADS; i++) {
        x_in_flight[i] = x_quads[x_rows[i] * X_PITCH + step * STEP_QUADS + loaded_quad(i)];
    }
}

// Quantized weights are finite, so the zeros past the end of k silence the chunk that stands in.
fn commit(step: u32) {
    @unroll for (var i = 0u; i < WEIGHT_LOADS; i++) {
        if loads_weights(i) {
            let at = loaded_row(i) * PITCH + thread % STEP_RUNS * 3u;
            let chunk = weight_decode(weights_in_flight[i], loaded_run(step, i));
            weight_tile[at] = chunk.low;
            weight_tile[at + 1u] = chunk.high;
            weight_tile[at + 2u] = bitcast<vec4<u32>>(vec4(chunk.scale, chunk.bias).xzyw);
        }
    }
    @unroll for (var i = 0u; i < X_LOADS; i++) {
        if loaded_place(i) < TILE_TOKENS {
            x_tile[loaded_place(i) * PITCH + loaded_quad(i)] = x_in_flight[i];
        }
    }
}

// `line` is the weights' scale and bias for each half, and `x` as `stage_bytes.wgsl` describes it.
fn add_chunk(sum: f32, dots: vec2<i32>, line: vec4<f32>, x: vec4<f32>) -> f32 {
    if HAS_ONE_SCALE {
        return fma(fma(f32(dots.x), x.x, f32(dots.y) * x.y), line.x, fma(x.z + x.w, line.y, sum));
    }
    let scaled = vec2<f32>(dots) * x.xy;
    return add_dot(sum, vec4(scaled.x, x.z, scaled.y, x.w), line);
}

fn accumulate() {
    for (var quad = 0u; quad < rolled(STEP_QUADS); quad += 3u) {
        var weights: array<array<vec4<u32>, 3>, THREAD_ROWS>;
        @unroll for (var r = 0u; r < THREAD_ROWS; r++) {
            let at = own_row(r) * PITCH + quad;
            weights[r] = array(weight_tile[at], weight_tile[at + 1u], weight_tile[at + 2u]);
        }
        @unroll for (var t = 0u; t < THREAD_TOKENS; t++) {
            let at = own_place(t) * PITCH + quad;
            let low = x_tile[at];
            let high = x_tile[at + 1u];
            let scales = bitcast<vec4<f32>>(x_tile[at + 2u]);
            @unroll for (var r = 0u; r < THREAD_ROWS; r++) {
                let dots = vec2(dot16(weights[r][0], low), dot16(weights[r][1], high));
                sums[t][r] = add_chunk(sums[t][r], dots, bitcast<vec4<f32>>(weights[r][2]), scales);
            }
        }
    }
}

fn emit_tile() {
    const OWN_ROWS = THREAD_ROWS / MATRICES;
    @unroll for (var t = 0u; t < THREAD_TOKENS; t++) {
        let token = token_or_first(own_place(t));
        // The epilogue's loads have no condition, so that a token's are in flight together.
        var args: array<Args, OWN_ROWS>;
        @unroll for (var r = 0u; r < OWN_ROWS; r++) {
            let row = min(first_row + own_row(r), OUTPUTS - 1u) - FIRST_ROW;
            args[r] = fetch_args((split * ALL_TOKENS + token) * (OUTPUTS - FIRST_ROW) + row);
        }
        @unroll for (var r = 0u; r < OWN_ROWS; r++) {
            if has_token(own_place(t)) && first_row + own_row(r) < OUTPUTS {
                finish(args[r], sums[t][r], sums[t][r + THREAD_ROWS - OWN_ROWS]);
            }
        }
    }
}
