// Flash attention in f32: `panels.wgsl` with (query, head) pairs as the own rows, walking the keys.

@uses attention/pages, attention/panels, attention/problem, attention/spans;
@requires const EACH, LANES: u32;
@requires const PREFETCHES: bool;
@requires fn key_dots() -> Block;
@requires fn lanes_max(value: vec4<f32>) -> vec4<f32>;
@requires fn request_own, request_walked(first: u32, end: u32);
@requires fn commit_own();
@requires fn lanes_sum(value: f32) -> f32;

// The components of these vectors are the thread's rows.
var<private> rows: vec4<u32>;
var<private> largest: vec4<f32>;
var<private> totals: vec4<f32>;
var<private> row_ranges: array<vec2<u32>, EACH>;

fn attend(cells: vec4<u32>, span: vec2<u32>) {
    var biases: Block;
    @unroll for (var r = 0u; r < EACH; r++) {
        biases[r] = biases_of(rows[r], cells);
    }
    var scores = key_dots();
    var raised = largest;
    @unroll for (var r = 0u; r < EACH; r++) {
        let is_in_range = are_within(cells, within_span(row_ranges[r], span));
        let biased = fma(vec4(slope(rows[r])), biases[r], capped_4(scores[r] * SCALE));
        scores[r] = hide(biased, is_in_range & are_shown(biases[r]));
        raised[r] = max(raised[r], max4(scores[r]));
    }
    raised = lanes_max(raised);

    let decay = exp(largest - raised);
    largest = raised;
    @unroll for (var r = 0u; r < EACH; r++) {
        scores[r] = exp(scores[r] - largest[r]);
        totals[r] = totals[r] * decay[r] + sum4(scores[r]);
        @unroll for (var octet = 0u; octet < LANE_OCTETS; octet++) {
            sums[r][octet] *= decay[r];
        }
    }
    add_weighted(scores);
}

fn run(group: u32) {
    let first = take_pairs(group, OWN);
    request_own(first, all_pairs());
    commit_own();
    @unroll for (var r = 0u; r < EACH; r++) {
        let pair = min(first + own_place(r), all_pairs() - 1u);
        rows[r] = pair_row(pair);
        row_ranges[r] = visible(pair / GROUP_HEADS);
    }

    largest = vec4(-FLOAT_MAX);
    let range = visible(min(first + thread % OWN, all_pairs() - 1u) / GROUP_HEADS);
    for (var span = next_span(range, 0u); span.x != NOWHERE; span = next_span(range, span.y)) {
        let start = open_pages(span, WALKED);
        if PREFETCHES {
            request_walked(start, span.y);
        }
        for (var base = start; base < span.y; base += WALKED) {
            if !PREFETCHES {
                request_walked(base, span.y);
            }
            let is_shown = turn_page(base, span.y, WALKED);
            show_requested();
            if PREFETCHES {
                request_walked(base + WALKED, span.y);
            }
            if is_shown {
                attend(base + walked_places(), span);
            }
        }
    }

    @unroll for (var r = 0u; r < EACH; r++) {
        totals[r] = lanes_sum(totals[r]);
    }
    merge_sharers();
    @unroll for (var r = 0u; r < EACH; r++) {
        if first + own_place(r) < all_pairs() {
            emit_sums(r, rows[r], conclude(rows[r], largest[r], totals[r], thread % LANES == 0u));
        }
    }
}
