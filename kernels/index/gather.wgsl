// Copies the table entries that the ids name. Each thread moves four elements.

override IDS: u32;       // in all batches
override BATCH_IDS: u32; // in one batch
override ENTRIES: u32;   // in one batch of the table
override LEN: u32;       // elements in an entry

fn run(group: u32) {
    let quads = div_ceil(LEN, 4u);
    let index = group * THREADS + thread;
    let row = index / quads;
    let column = index % quads * 4u;
    if row < IDS {
        let id = u32(ids(row));
        var values = vec4<Number>();
        if id < ENTRIES {
            values = x_quad(row / BATCH_IDS * ENTRIES + id, column);
        }
        emit_quad(row, column, values);
    }
}
