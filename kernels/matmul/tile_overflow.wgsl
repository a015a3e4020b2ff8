// Decoded weights can exceed f16's range, and then give `tile_cooperative.wgsl` sums that are not
// finite. A lane that finds one computes its results again, with the weights in f32. That is slow,
// but no trained model needs it.

// False if the host has seen that all scales are small. The code below then costs no registers.
override MAY_OVERFLOW: bool;

@uses matmul/chunk_halves, matmul/product, matmul/staged_order, matmul/tile;
@uses matmul/tile_cooperative;
@requires const MATRICES: u32;
@requires var x_words: array<u32>;
@requires fn x_factors(index: u32) -> f32;
@requires fn tile_matrix() -> u32;
@requires fn row_factor(row: u32) -> f32;
@requires fn weight_octet(packed: Packed, run: u32, octet: u32) -> mat2x4<f32>;

fn redo_in_f32(first_step: u32, end_step: u32) {
    let runs = min(vec2(first_step, end_step) * STEP_RUNS, vec2(row_runs()));
    // The cause may be a token that holds NaN, which must not change how others are rounded.
    if !MAY_OVERFLOW || !has_overflow(runs) {
        return;
    }
    for (var i = 0u; i < PATCHES * LANE_QUADS; i++) {
        let quad = result_quad(i / LANE_QUADS, i % LANE_QUADS);
        if quad.exists {
            var sums: mat2x4<f32>;
            for (var k = 0u; k < 4u * MATRICES; k++) {
                let sum = dot_in_f32(k / 4u, start_of(quad, k), quad.x_row, runs) * x_factors(quad.x_row);
                let is_own = vec4(0u, 1u, 2u, 3u) == vec4(k % 4u);
                sums[0] = select(sums[0], vec4(sum), is_own & vec4(k < 4u));
                sums[1] = select(sums[1], vec4(sum), is_own);
            }
            emit_results(quad, sums[0], sums[1]);
        }
    }
}

// The weights of one of a quad's rows: 0 to 3 in the first matrix, and 4 to 7 in the second.
fn start_of(quad: ResultQuad, k: u32) -> u32 {
    return weights_start(k / 4u, tile_matrix(), first_row + quad.row + k % 4u);
}

fn has_overflow(runs: vec2<u32>) -> bool {
    var marks = vec4(0u);
    for (var i = 0u; i < ROW_FRAGMENTS * 4u; i++) {
        let quad = result_quad(i / (4u * MATRICES), 0u);
        let k = i % (4u * MATRICES);
        let factor = row_factor(k / 4u * OUT_ROWS + quad.row + k % 4u);
        for (var octet = runs.x * (RUN / 8u); octet < runs.y * (RUN / 8u); octet++) {
            let run = octet / (RUN / 8u);
            let packed = fetch_weights(k / 4u, start_of(quad, k), run);
            marks |= mark_non_finite(tile_halves(packed, run, octet % (RUN / 8u), factor));
        }
    }
    return any(marks != vec4(0u));
}

fn dot_in_f32(which: u32, start: u32, x_row: u32, runs: vec2<u32>) -> f32 {
    var sum = 0.0;
    for (var octet = runs.x * (RUN / 8u); octet < runs.y * (RUN / 8u); octet++) {
        let run = octet / (RUN / 8u);
        let weights = weight_octet(fetch_weights(which, start, run), run, octet % (RUN / 8u));
        sum += dot(weights[0], staged_quad(x_row, octet * 8u));
        sum += dot(weights[1], staged_quad(x_row, octet * 8u + 4u));
    }
    return sum;
}

fn staged_quad(x_row: u32, column: u32) -> vec4<f32> {
    let at = x_row * X_PITCH * 4u + staged_words(column);
    return reordered(vec4(unpack_f16(x_words[at.x]), unpack_f16(x_words[at.y])));
}
