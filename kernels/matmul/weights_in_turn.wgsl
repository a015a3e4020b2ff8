// The threads load the runs of a step's weights in turn, for a tile in shared memory.

@uses matmul/tile;
@requires const TILE_ROWS, MATRICES: u32;

const WEIGHT_LOADS = (TILE_ROWS * STEP_RUNS + THREADS - 1u) / THREADS;

fn loads_weights(i: u32) -> bool {
    return (i + 1u) * THREADS <= TILE_ROWS * STEP_RUNS || i * THREADS + thread < TILE_ROWS * STEP_RUNS;
}

fn loaded_row(i: u32) -> u32 {
    return i * (THREADS / STEP_RUNS) + thread / STEP_RUNS;
}

// A constant wherever the sizes allow, which spares the load a branch.
fn loaded_matrix(i: u32) -> u32 {
    const ROWS_AT_ONCE = THREADS / STEP_RUNS;
    return select(loaded_row(i), i * ROWS_AT_ONCE, OUT_ROWS % ROWS_AT_ONCE == 0u) / OUT_ROWS % MATRICES;
}

fn loaded_output(i: u32) -> u32 {
    return loaded_row(i) % OUT_ROWS;
}

fn run_in_step(i: u32) -> u32 {
    return thread % STEP_RUNS;
}
