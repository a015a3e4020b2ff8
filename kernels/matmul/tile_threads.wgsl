// What the tiled products without cooperative matrices share. A thread sums THREAD_TOKENS ×
// THREAD_ROWS results, whose rows are ROW_LANES apart so that neighbouring threads read and write
// neighbouring rows.

@uses matmul/product, matmul/tile;
@requires const TILE_ROWS, THREAD_ROWS, TILE_TOKENS, THREAD_TOKENS, MATRICES, X_LOADS: u32;
@requires const PREFETCHES: bool;
@requires fn loaded_place(i: u32) -> u32;
@requires fn request_x, commit(step: u32);
@requires fn accumulate();
@requires fn has_token(place: u32) -> bool;
@requires fn token_at(place: u32) -> u32;
@requires alias Args;
@requires fn fetch_args(index: u32) -> Args;
@requires fn finish(args: Args, r0: f32, r1: f32);

const ROW_LANES = TILE_ROWS / THREAD_ROWS;
const TOKEN_LANES = TILE_TOKENS / THREAD_TOKENS;

var<private> x_rows: array<u32, X_LOADS>;
var<private> sums: array<array<f32, THREAD_ROWS>, THREAD_TOKENS>;

// Among the tile's weight rows, and among its tokens.
fn own_row(r: u32) -> u32 {
    return r * ROW_LANES + thread % ROW_LANES;
}

fn own_place(t: u32) -> u32 {
    return t * TOKEN_LANES + thread / ROW_LANES;
}

fn request(step: u32) {
    request_weights(step);
    request_x(step);
}

fn multiply_tile(first_step: u32, end_step: u32) {
    @unroll for (var i = 0u; i < X_LOADS; i++) {
        x_rows[i] = x_row_at(min(loaded_place(i), TILE_TOKENS - 1u));
    }
    if PREFETCHES {
        request(first_step);
    }
    for (var step = first_step; step < end_step; step++) {
        if !PREFETCHES {
            request(step);
        }
        commit(step);
        workgroupBarrier();
        if PREFETCHES {
            request(min(step + 1u, end_step - 1u));
        }
        accumulate();
        workgroupBarrier();
    }

    const OWN_ROWS = THREAD_ROWS / MATRICES;
    @unroll for (var t = 0u; t < THREAD_TOKENS; t++) {
        let is_there = has_token(own_place(t));
        let token = select(token_at(0u), token_at(own_place(t)), is_there);
        // The epilogue's loads have no condition, so that a token's are in flight together.
        var args: array<Args, OWN_ROWS>;
        @unroll for (var r = 0u; r < OWN_ROWS; r++) {
            let row = min(first_row + own_row(r), OUTPUTS - 1u) - FIRST_ROW;
            args[r] = fetch_args((split * ALL_TOKENS + token) * (OUTPUTS - FIRST_ROW) + row);
        }
        @unroll for (var r = 0u; r < OWN_ROWS; r++) {
            if is_there && first_row + own_row(r) < OUTPUTS {
                finish(args[r], sums[t][r], sums[t][r + THREAD_ROWS - OWN_ROWS]);
            }
        }
    }
}
