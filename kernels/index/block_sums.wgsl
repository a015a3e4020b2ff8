// Sums each block of entries that all have one id. Otherwise one thread of `segment_sum.wgsl` could
// be left with millions of entries, and outlast the driver's patience.

@uses common/long_sum, index/entries;
@requires fn ids(index: u32) -> i32;
@requires fn emit_quad(row: u32, column: u32, r0: vec4<f32>);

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
