// Elementwise work that also needs sums or maxima of its rows. Each of those is a pass over the
// row, and all passes but the first find it in a cache.

@uses rows/rows;
@requires fn find_totals(row: u32, first: u32);
@requires fn emit_quad(row: u32, column: u32);

fn process(row: u32, first: u32) {
    find_totals(row, first);
    for (var offset = 0u; is_live && offset < PART_LEN; offset += STRIDE) {
        emit_quad(row, first + offset);
    }
}
