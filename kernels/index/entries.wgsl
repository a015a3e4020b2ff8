// The entries that `index_add` sums, in the order of their ids.

@uses common/long_sum;
@requires fn order(index: u32) -> i32;
@requires fn x_quad(row: u32, column: u32) -> vec4<f32>;

@varying override BATCHES: u32;
@varying override IDS: u32; // in one batch
@varying override LEN: u32; // elements in an entry
@varying override BLOCKS: u32; // whole blocks of entries in one batch, or 0 if they have no sums
@varying override BLOCK_LEN: u32;

alias Number = f32;

fn add_entries(start: LongSum, batch: u32, range: vec2<u32>, column: u32) -> LongSum {
    var sums = start;
    for (var i = range.x; i < range.y; i++) {
        let entry = u32(order(batch * IDS + i));
        let terms = x_quad(batch * IDS + min(entry, IDS - 1u), column);
        sums = plus(sums, select(vec4(0.0), terms, entry < IDS));
    }
    return sums;
}
