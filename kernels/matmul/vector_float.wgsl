// The f32 products of `vector.wgsl`.

@uses matmul/product, matmul/vector;
@requires const PANEL_RUNS, TOKENS: u32;
@requires fn weight_octet(packed: Packed, run: u32, octet: u32) -> mat2x4<f32>;

const RUN_QUADS = RUN / 4u;

// Lanes read neighbouring runs, so the run is the last index. The padding spreads the writes.
var<workgroup> staged: array<array<vec4<f32>, PANEL_RUNS + 1u>, TOKENS * RUN_QUADS>;

fn stage_octet(token: u32, octet: u32, values: mat2x4<f32>, stores: bool) {
    if stores {
        let at = token * RUN_QUADS + octet * 2u % RUN_QUADS;
        staged[at][octet * 2u / RUN_QUADS] = values[0];
        staged[at + 1u][octet * 2u / RUN_QUADS] = values[1];
    }
}

// A stand-in may be infinite, which the zeros that it meets would not silence.
fn accumulate(buffer: u32, run: u32, staged_run: u32, is_real: bool) {
    @unroll for (var octet = 0u; octet < RUN / 8u; octet++) {
        @unroll for (var row = 0u; row < LANE_ROWS; row++) {
            let weights = weight_octet(in_flight[buffer][row], run, octet);
            @unroll for (var token = 0u; token < TOKENS; token++) {
                let at = token * RUN_QUADS + octet * 2u;
                let sum = dot8(weights, mat2x4(staged[at][staged_run], staged[at + 1u][staged_run]));
                sums[row][token] += select(0.0, sum, is_real);
            }
        }
    }
}
