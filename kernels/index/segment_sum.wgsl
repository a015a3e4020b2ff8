// Sums the entries that have each id. The ids are sorted, so a row finds its own by binary search.
// Each thread sums four elements, in the order of the entries.

override BATCHES: u32;
override IDS: u32;  // in one batch
override ROWS: u32; // in one batch of the result
override LEN: u32;  // elements in an entry

fn ids_below(batch: u32, bound: u32) -> u32 {
    var count = 0u;
    for (var step = 1u << firstLeadingBit(IDS); step > 0u; step /= 2u) {
        let id = ids(batch * IDS + min(count + step, IDS) - 1u);
        count += select(0u, step, id < i32(bound) && count + step <= IDS);
    }
    return count;
}

fn run(group: u32) {
    let quads = div_ceil(LEN, 4u);
    let index = group * THREADS + thread;
    let row = index / quads;
    let column = index % quads * 4u;
    if row < BATCHES * ROWS {
        let batch = row / ROWS;
        let end = ids_below(batch, row % ROWS + 1u);
        var sums = vec4(0.0);
        for (var i = ids_below(batch, row % ROWS); i < end; i++) {
            let entry = u32(order(batch * IDS + i));
            sums += select(vec4(0.0), x_quad(batch * IDS + min(entry, IDS - 1u), column), entry < IDS);
        }
        emit_quad(row, column, sums);
    }
}
