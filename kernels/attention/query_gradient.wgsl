// The gradient of the queries: the own rows are (query, head) pairs, which walk their keys.

@uses attention/gradient, attention/panels, attention/problem, attention/spans;
@requires const EACH: u32;
@requires fn key_dots, value_dots() -> Block;
@requires fn request_own, request_walked(first: u32, end: u32);
@requires fn commit_own();

var<private> queries: array<Query, EACH>;

fn add_keys(cells: vec4<u32>, end: u32) {
    var weights: Block;
    @unroll for (var r = 0u; r < EACH; r++) {
        weights[r] = biases_of(queries[r].row, cells);
    }
    let of_keys = key_dots();
    let of_values = value_dots();
    @unroll for (var r = 0u; r < EACH; r++) {
        @unroll for (var j = 0u; j < 4u; j++) {
            let cell = select(NOWHERE, cells[j], cells[j] < end);
            weights[r][j] = weight(queries[r], cell, weights[r][j], of_keys[r][j], of_values[r][j]);
        }
    }
    add_weighted(weights);
}

fn run(group: u32) {
    let first = take_pairs(group, OWN);
    request_own(first, all_pairs());
    commit_own();
    @unroll for (var r = 0u; r < EACH; r++) {
        queries[r] = query_of(first + own_place(r), all_pairs());
    }

    let range = query_of(first + thread % OWN, all_pairs()).range;
    for (var span = next_span(range, 0u); span.x != NOWHERE; span = next_span(range, span.y)) {
        request_walked(span.x, span.y);
        for (var base = span.x; base < span.y; base += WALKED) {
            advance(base, span.y);
            add_keys(base + walked_places(), span.y);
        }
    }

    merge_sharers();
    @unroll for (var r = 0u; r < EACH; r++) {
        if first + own_place(r) < all_pairs() {
            emit_sums(r, queries[r].row, SCALE);
        }
    }
}
