// The gradient of the keys or of the values: the own rows are cells, which walk the (query, head)
// pairs that may see them.

@uses attention/gradient, attention/pages, attention/panels, attention/problem;
@requires const EACH: u32;
@requires const OF_VALUES: bool;
@requires fn group_min, group_max(value: u32) -> u32;
@requires fn mask(index: u32) -> f32;
@requires fn key_dots, value_dots() -> Block;
@requires fn request_own, request_walked(first: u32, end: u32);
@requires fn commit_own();

// From the first pair whose range meets these cells, to the last.
fn pairs_that_see(first: u32, end: u32) -> vec2<u32> {
    var tokens = vec2(QUERIES, 0u);
    for (var base = 0u; base < QUERIES; base += THREADS) {
        let token = min(base + thread, QUERIES - 1u);
        let range = visible(token);
        if max(range.x, first) < min(range.y, end) {
            tokens = vec2(min(tokens.x, token), token + 1u);
        }
    }
    return vec2(group_min(tokens.x), group_max(tokens.y)) * GROUP_HEADS;
}

fn add_pairs(first_cell: u32, pairs: vec4<u32>, end: u32) {
    var queries: array<Query, 4>;
    var weights: Block;
    @unroll for (var j = 0u; j < 4u; j++) {
        queries[j] = query_of(pairs[j], end);
        @unroll for (var r = 0u; r < EACH; r++) {
            let cell = min(first_cell + own_place(r), CELLS - 1u);
            weights[r][j] = mask(queries[j].row * CELLS + cell);
        }
    }
    let of_keys = key_dots();
    let of_values = value_dots();
    @unroll for (var r = 0u; r < EACH; r++) {
        let cell = first_cell + own_place(r);
        @unroll for (var j = 0u; j < 4u; j++) {
            weights[r][j] = weight(queries[j], cell, weights[r][j], of_keys[r][j], of_values[r][j]);
        }
    }
    add_weighted(weights);
}

fn run(group: u32) {
    let first = take_tile(group) * OWN;
    request_own(first, CELLS);
    commit_own();

    let pairs = pairs_that_see(first, first + OWN);
    request_walked(pairs.x, max(pairs.y, 1u));
    for (var base = pairs.x; base < pairs.y; base += WALKED) {
        advance(base, pairs.y);
        add_pairs(first, base + walked_places(), pairs.y);
    }

    merge_sharers();
    @unroll for (var r = 0u; r < EACH; r++) {
        if first + own_place(r) < CELLS {
            emit_sums(r, cell_row(first + own_place(r)), select(SCALE, 1.0, OF_VALUES));
        }
    }
}
