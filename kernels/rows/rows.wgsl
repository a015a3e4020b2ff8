// Gives each row to a team of TEAM threads, which walks it four elements at a time.
// A kernel of this family defines `process`.

override ROWS: u32;
override LEN: u32;

const STRIDE = TEAM * 4u;

// Teams past the last row repeat it, to keep the workgroup's barriers uniform, and store nothing.
var<private> is_live: bool;

fn run(group: u32) {
    let row = group * (THREADS / TEAM) + thread / TEAM;
    is_live = row < ROWS;
    process(min(row, ROWS - 1u), thread % TEAM * 4u);
}

// Replaces the elements of a quad that lie past the row's end.
fn padded(quad: vec4<f32>, column: u32, filler: f32) -> vec4<f32> {
    if LEN % 4u == 0u {
        return quad;
    }
    return select(vec4(filler), quad, vec4(column) + vec4(0u, 1u, 2u, 3u) < vec4(LEN));
}
