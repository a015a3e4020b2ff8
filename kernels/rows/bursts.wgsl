// Walks a row in bursts of BURST quads for each thread, whose loads are all in flight together.
// A row that is a single burst is read once, and stays in registers for the later passes.

const BURST_LEN = BURST * STRIDE;

var<private> burst: array<vec4<f32>, BURST>;

fn load_burst(row: u32, column: u32) {
    @unroll for (var i = 0u; i < BURST; i++) {
        burst[i] = x_quad(row, column + i * STRIDE);
    }
}

fn reload_burst(row: u32, column: u32) {
    if LEN > BURST_LEN {
        load_burst(row, column);
    }
}

// Replaces the elements of the burst's quad `i` that lie past the row's end.
fn within_row(quad: vec4<f32>, column: u32, i: u32, filler: f32) -> vec4<f32> {
    let columns = column + i * STRIDE + vec4(0u, 1u, 2u, 3u);
    return select(vec4(filler), quad, (columns < vec4(LEN)) | vec4(LEN % BURST_LEN == 0u));
}
