// Sums the entries that have each id. The ids are sorted, so a row finds its own by binary search.
// Each thread sums four elements, in the order of the entries. Of a long run of entries it takes
// whole blocks from `block_sums.wgsl`.

@uses common/long_sum, index/entries;
@requires fn ids(index: u32) -> i32;
@requires fn block_sums_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn emit_quad(row: u32, column: u32, r0: vec4<f32>);

@varying override ROWS: u32; // in one batch of the result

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
        let first = ids_below(batch, row % ROWS);
        let end = ids_below(batch, row % ROWS + 1u);
        let first_block = div_ceil(first, BLOCK_LEN);
        let end_block = min(end / BLOCK_LEN, BLOCKS);
        var sums = LongSum();
        var next = first;
        if first_block < end_block {
            sums = add_entries(sums, batch, vec2(first, first_block * BLOCK_LEN), column);
            for (var block = first_block; block < end_block; block++) {
                sums = plus(sums, block_sums_quad(batch * BLOCKS + block, column));
            }
            next = end_block * BLOCK_LEN;
        }
        emit_quad(row, column, add_entries(sums, batch, vec2(next, end), column).value);
    }
}
