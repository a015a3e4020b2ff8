// Sums each block of entries that all have one id. Otherwise one thread of `segment_sum.wgsl` could
// be left with millions of entries, and outlast the driver's patience.

fn run(group: u32) {
    let index = group * THREADS + thread;
    let block = index / div_ceil(LEN, 4u);
    let column = index % div_ceil(LEN, 4u) * 4u;
    if block < BATCHES * BLOCKS {
        let batch = block / BLOCKS;
        let first = block % BLOCKS * BLOCK_LEN;
        let has_one_id = ids(batch * IDS + first) == ids(batch * IDS + first + BLOCK_LEN - 1u);
        let range = vec2(first, first + select(0u, BLOCK_LEN, has_one_id));
        emit_quad(block, column, add_entries(LongSum(), batch, range, column).value);
    }
}
