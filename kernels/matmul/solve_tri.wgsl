// Forward substitution. The workgroup shares one matrix, and each thread solves for one column,
// whose unknowns it keeps in registers.

@requires const ROWS: u32;
@requires fn rhs(index: u32) -> f32;
@requires fn matrix_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn emit(index: u32, r0: f32);

@varying override COLUMNS: u32;

const QUADS = (ROWS + 3u) / 4u;

// The lower triangle alone: rows 4b to 4b + 3 have b + 1 quads each.
var<workgroup> triangle: array<vec4<f32>, 2u * QUADS * (QUADS + 1u)>;

fn row_start(row: u32) -> u32 {
    return (row / 4u + 1u) * (row / 4u * 2u + row % 4u);
}

fn run(group: u32) {
    let system = group / div_ceil(COLUMNS, THREADS);
    let column = group % div_ceil(COLUMNS, THREADS) * THREADS + thread;
    let first = system * ROWS * COLUMNS + min(column, COLUMNS - 1u);
    var unknowns: array<vec4<f32>, QUADS>;
    @unroll for (var row = 0u; row < ROWS; row++) {
        unknowns[row / 4u][row % 4u] = rhs(first + row * COLUMNS);
    }
    @unroll for (var base = 0u; base < ROWS * QUADS; base += THREADS) {
        let row = (base + thread) / QUADS;
        let quad = (base + thread) % QUADS;
        let factors = matrix_quad(system * ROWS + min(row, ROWS - 1u), quad * 4u);
        if row < ROWS && quad <= row / 4u {
            triangle[row_start(row) + quad] = factors;
        }
    }
    workgroupBarrier();

    @unroll for (var row = 0u; row < ROWS; row++) {
        var known = vec4(0.0);
        @unroll for (var quad = 0u; quad < QUADS; quad++) {
            if quad < row / 4u {
                known = fma(triangle[row_start(row) + quad], unknowns[quad], known);
            }
        }
        let last = triangle[row_start(row) + row / 4u];
        let is_before = vec4(0u, 1u, 2u, 3u) < vec4(row % 4u);
        known += select(vec4(0.0), last * unknowns[row / 4u], is_before);
        let rest = unknowns[row / 4u][row % 4u] - sum4(known);
        unknowns[row / 4u][row % 4u] = rest / last[row % 4u];
    }
    if column < COLUMNS {
        @unroll for (var row = 0u; row < ROWS; row++) {
            emit(first + row * COLUMNS, unknowns[row / 4u][row % 4u]);
        }
    }
}
