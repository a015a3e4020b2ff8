// The problem that all matmul kernels share: `out[token, row] = Σ x[token, k] × weight[row, k]`.
//
// Tokens come in consecutive runs of BATCH_TOKENS, and run `b` uses the matrix `ids(b)`: `b`
// itself in a batched product, the chosen expert otherwise. With MATRICES = 2 there is a second
// product with the same x, and the epilogue gets both.

@requires const weight_RUN, MATRICES: u32;
@requires alias weight_Packed;
@requires fn second_weight_start, weight_start(row: u32) -> u32;
@requires fn second_weight_fetch, weight_fetch(start: u32, run: u32) -> Packed;

@varying override DEPTH: u32; // k
@varying override OUTPUTS: u32; // rows of one matrix
@varying override BATCH_TOKENS: u32;
@varying override MATRIX_COUNT: u32; // ids from here on give zeros
@varying override X_SHARE: u32; // how many consecutive tokens read one row of x

// Weights are loaded in runs: a chunk of 32 quantized elements, or 8 floats.
const RUN = weight_RUN;
alias Packed = weight_Packed;

fn row_runs() -> u32 {
    return div_ceil(DEPTH, RUN);
}

// Rows past the end repeat the last, so that loads need no branch. Their results are dropped.
fn weights_start(which: u32, id: u32, row: u32) -> u32 {
    return matrix_row_start(which, id, min(row, OUTPUTS - 1u));
}

// The same in tiles of `size` rows. Where those come out even, a thread's rows lie at constant
// distances, and need no register each.
fn tile_row_start(which: u32, id: u32, row: u32, size: u32) -> u32 {
    return matrix_row_start(which, id, select(min(row, OUTPUTS - 1u), row, OUTPUTS % size == 0u));
}

fn matrix_row_start(which: u32, id: u32, row: u32) -> u32 {
    let at = min(id, MATRIX_COUNT - 1u) * OUTPUTS + row;
    if MATRICES == 2u && which == 1u {
        return second_weight_start(at);
    }
    return weight_start(at);
}

fn fetch_weights(which: u32, start: u32, run: u32) -> Packed {
    if MATRICES == 2u && which == 1u {
        return second_weight_fetch(start, run);
    }
    return weight_fetch(start, run);
}
