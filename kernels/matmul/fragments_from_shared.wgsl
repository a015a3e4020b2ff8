// The portable way for `tile_cooperative.wgsl` to get its weights: decoded into shared memory, and
// loaded from there as matrices.

@uses common/matrices, matmul/product, matmul/tile, matmul/tile_cooperative, matmul/weights_in_turn;
@requires const TILE_ROWS, SIDE: u32;
@requires alias Right, RightBits;
@requires fn line_of(row: u32) -> u32;
@requires fn row_factor(row: u32) -> f32;
@requires fn tile_halves(packed: Packed, run: u32, octet: u32, factor: f32) -> vec4<u32>;

const SHARED_ROWS = TILE_ROWS;
const WEAVE = clamp(8u / STEP_RUNS, 1u, RUN / 8u);

// The order of k within a step is free, as long as both tiles agree. Neighbouring threads decode
// neighbouring runs, whose octets are woven together, WEAVE at a time, so that the threads' stores
// fall into different banks. This gives the octet of the step that a tile's column holds.
fn octet_at(column: u32) -> u32 {
    if WEAVE == RUN / 8u {
        return column;
    }
    return column % 8u / WEAVE * (RUN / 8u) + column / 8u * WEAVE + column % WEAVE;
}

fn commit_weights(step: u32, buffer: u32) {
    @unroll for (var i = 0u; i < WEIGHT_LOADS; i++) {
        if loads_weights(i) {
            let at = buffer + line_of(loaded_row(i)) * PITCH + thread % STEP_RUNS * WEAVE;
            @unroll for (var octet = 0u; octet < RUN / 8u; octet++) {
                let factor = row_factor(loaded_row(i));
                let halves = tile_halves(weights_in_flight[i], loaded_run(step, i), octet, factor);
                let kept = select(halves, vec4(0u), is_past_the_end(step, i));
                tiles[at + octet % WEAVE + octet / WEAVE * 8u] = bitcast<vec4<f32>>(kept);
            }
        }
    }
}

fn weight_fragment(step: u32, buffer: u32, r: u32, k: u32) -> Right {
    return right_from_bits(coopLoad<RightBits>(&tiles[buffer + fragment_row(r) * PITCH + k * (SIDE / 8u)], PITCH));
}
