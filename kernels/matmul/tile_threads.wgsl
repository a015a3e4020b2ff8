// What the tiled products without cooperative matrices share. The threads form a grid of ROW_LANES ×
// TOKEN_LANES over the tile, and each sums THREAD_ROWS × THREAD_TOKENS results.

@uses matmul/tile;
@requires const TILE_ROWS, THREAD_ROWS, TILE_TOKENS, THREAD_TOKENS, X_LOADS: u32;
@requires const PREFETCHES: bool;
@requires fn loaded_place(i: u32) -> u32;
@requires fn request_x, commit(step: u32);
@requires fn accumulate, emit_tile();

const ROW_LANES = TILE_ROWS / THREAD_ROWS;
const TOKEN_LANES = TILE_TOKENS / THREAD_TOKENS;

var<private> x_rows: array<u32, X_LOADS>;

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
        commit(first_step);
    }
    for (var step = first_step; step < end_step; step++) {
        let loaded = select(step, min(step + 1u, end_step - 1u), PREFETCHES);
        request(loaded);
        if !PREFETCHES {
            commit(loaded);
        }
        workgroupBarrier();
        // Large parts leave a core few threads, which must have their loads early.
        if THREAD_ROWS * THREAD_TOKENS < 64u || !PREFETCHES || opaque_true() {
            accumulate();
            workgroupBarrier();
            if PREFETCHES {
                commit(loaded);
            }
        }
    }
    emit_tile();
}
