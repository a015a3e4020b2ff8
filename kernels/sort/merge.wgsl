// Merges neighbouring sorted runs. Each thread finds its element's place by counting, with a binary
// search, the elements of the other run that go before it.

@requires fn keys, positions(index: u32) -> i32;
@requires fn put(index: u32, key: u32, position: i32);

@varying override ROWS: u32;
@varying override LEN: u32;
override RUN: u32;

fn run(group: u32) {
    let index = min(group * THREADS + thread, ROWS * LEN - 1u);
    let row_start = index / LEN * LEN;
    let own = index % LEN / RUN;
    let other_start = min((own ^ 1u) * RUN, LEN);
    let other_len = min(LEN - other_start, RUN);
    let key = bitcast<u32>(keys(index));

    var before = 0u;
    for (var step = RUN; step > 0u; step /= 2u) {
        let other = bitcast<u32>(keys(row_start + min(other_start + before + step, LEN) - 1u));
        // On a tie the earlier run goes first.
        let goes_before = other < key || (other == key && own % 2u == 1u);
        before += select(0u, step, goes_before && before + step <= other_len);
    }
    if group * THREADS + thread == index {
        put(index - own % 2u * RUN + before, key, positions(index));
    }
}
