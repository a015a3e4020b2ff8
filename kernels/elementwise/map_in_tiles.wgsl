// Elementwise work on an argument that is transposed: its neighbours in memory are a row of the
// result apart. A workgroup takes a tile of rows, and each subgroup a smaller one, so that the
// reads and the writes both fill whole memory sectors.

@requires const QUADS_EACH: u32;
@requires fn emit_quad(row: u32, column: u32);

@varying override ROWS: u32;

const TILE_ROWS = 32u;
const TILE_QUADS = THREADS / TILE_ROWS * QUADS_EACH;

fn run(group: u32) {
    let row_tiles = div_ceil(ROWS, TILE_ROWS);
    let row = group % row_tiles * TILE_ROWS + thread / 4u % TILE_ROWS;
    let first_quad = group / row_tiles * TILE_QUADS + thread / (4u * TILE_ROWS) * 4u + thread % 4u;
    @unroll for (var i = 0u; i < QUADS_EACH; i++) {
        if row < ROWS {
            emit_quad(row, (first_quad + i * (THREADS / TILE_ROWS)) * 4u);
        }
    }
}
