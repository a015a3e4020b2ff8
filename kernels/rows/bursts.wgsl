// Walks a part of a row in bursts of BURST quads for each thread, whose loads are all in flight
// together, and which then stay in registers.

@uses rows/rows;
@requires const BURST: u32;
@requires fn x_quad(row: u32, column: u32) -> vec4<f32>;

const BURST_LEN = BURST * STRIDE;

var<private> burst: array<vec4<f32>, BURST>;

fn load_burst(row: u32, column: u32) {
    @unroll for (var i = 0u; i < BURST; i++) {
        burst[i] = x_quad(row, column + i * STRIDE);
    }
}

// Replaces the elements of the burst's quad `i` that lie past the part's end.
fn within_part(quad: vec4<f32>, column: u32, i: u32, filler: f32) -> vec4<f32> {
    let are_all_full = LEN % BURST_LEN == 0u && PART_LEN % BURST_LEN == 0u && LEN % PART_LEN == 0u;
    let is_inside = quad_columns(column + i * STRIDE) < vec4(part_end());
    return select(vec4(filler), quad, is_inside | vec4(are_all_full));
}
