// Attention for one query and up to four heads that share their keys: the kernel for decoding,
// where the time goes into reading the cache, and the one that every device can run.
//
// A team of LANES threads reads one key and its value, eight elements a lane, and has AHEAD such
// pairs in flight. Every team keeps a softmax of its own; they are merged at the end. Long ranges
// are cut among up to SPLITS workgroups, and `splits.wgsl` merges those.

@uses attention/pages, attention/problem;
@requires const LANES, AHEAD, KEY_LEN, VALUE_LEN, HEADS, keys_RUN, values_RUN: u32;
@requires const LOADS_LATE: bool;
@requires alias keys_Packed, values_Packed;
@requires fn keys_start, values_start(row: u32) -> u32;
@requires fn keys_fetch(start: u32, run: u32) -> keys_Packed;
@requires fn values_fetch(start: u32, run: u32) -> values_Packed;
@requires fn keys_octet(packed: keys_Packed, run: u32, octet: u32) -> mat2x4<f32>;
@requires fn lanes_sum(value: f32) -> f32;
@requires fn mask(index: u32) -> f32;
@requires fn values_octet(packed: values_Packed, run: u32, octet: u32) -> mat2x4<f32>;
@requires fn emit_quad(row: u32, column: u32, r0: vec4<f32>);
@requires fn stage_quad(index: u32, values: vec4<f32>);
@requires fn query_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn merge_splits(job: u32, split: u32, busy_splits: u32);

@varying override SPLITS: u32;
override LEAST_ROUNDS: u32; // a range is cut only into parts of at least this many rounds
// Without device fences, the splits are merged by a second dispatch, in which this is set.
override ONLY_MERGES: bool;

const TEAMS = THREADS / LANES;
const ROUND_KEYS = TEAMS * AHEAD;
const KEY_OCTETS = (KEY_LEN + 8u * LANES - 1u) / (8u * LANES);
const VALUE_OCTETS = (VALUE_LEN + 8u * LANES - 1u) / (8u * LANES);
const VALUE_QUADS = (VALUE_LEN + 3u) / 4u;

// A part of one head's softmax, with four of its output columns.
struct Partial {
    largest: f32,
    total: f32,
    sums: vec4<f32>,
}

// The page of each of a team's cells in one round.
alias Pages = array<u32, AHEAD>;

// The components of these vectors are the heads.
var<workgroup> team_largest: array<vec4<f32>, TEAMS>;
var<workgroup> team_totals: array<vec4<f32>, TEAMS>;
var<workgroup> team_sums: array<array<vec4<f32>, HEADS * VALUE_QUADS>, TEAMS>;

var<private> first_row: u32; // of the queries and the output
var<private> queries: array<array<mat2x4<f32>, HEADS>, KEY_OCTETS>;
var<private> keys_in_flight: array<array<keys_Packed, KEY_OCTETS>, AHEAD>;
var<private> values_in_flight: array<array<values_Packed, VALUE_OCTETS>, AHEAD>;
var<private> largest: vec4<f32>;
var<private> totals: vec4<f32>;
var<private> sums: array<array<mat2x4<f32>, HEADS>, VALUE_OCTETS>;

// Lanes past the end of a head repeat its last octet.
fn own_column(octet: u32, len: u32) -> u32 {
    return min(octet * LANES + thread % LANES, (len - 1u) / 8u) * 8u;
}

// Cells past the end repeat the last visible one, so nothing outside the range is ever read.
fn own_cell(base: u32, i: u32) -> u32 {
    return base + i * TEAMS + thread / LANES;
}

fn is_readable(cell: u32, end: u32, page: u32) -> bool {
    return (cell < end) & is_in_pool(page);
}

fn pages_of_round(base: u32, end: u32) -> Pages {
    var found: Pages;
    @unroll for (var i = 0u; i < AHEAD; i++) {
        found[i] = page_of(own_cell(base, i), end);
    }
    return found;
}

fn request_keys(base: u32, end: u32, own_pages: Pages) {
    @unroll for (var i = 0u; i < AHEAD; i++) {
        let start = keys_start(row_in_page(own_pages[i], min(own_cell(base, i), end - 1u)));
        @unroll for (var octet = 0u; octet < KEY_OCTETS; octet++) {
            keys_in_flight[i][octet] = keys_fetch(start, own_column(octet, KEY_LEN) / keys_RUN);
        }
    }
}

fn request_values(base: u32, end: u32, own_pages: Pages) {
    @unroll for (var i = 0u; i < AHEAD; i++) {
        let start = values_start(row_in_page(own_pages[i], min(own_cell(base, i), end - 1u)));
        @unroll for (var octet = 0u; octet < VALUE_OCTETS; octet++) {
            let run = own_column(octet, VALUE_LEN) / values_RUN;
            values_in_flight[i][octet] = values_fetch(start, run);
        }
    }
}

// The scores of key `i` of this round: -inf where it is hidden.
fn scores_of(i: u32, cell: u32, end: u32, page: u32) -> vec4<f32> {
    var dots = vec4(0.0);
    @unroll for (var octet = 0u; octet < KEY_OCTETS; octet++) {
        let column = own_column(octet, KEY_LEN);
        let key = keys_octet(keys_in_flight[i][octet], column / keys_RUN, column % keys_RUN / 8u);
        let is_inside = KEY_LEN == KEY_OCTETS * LANES * 8u || (octet * LANES + thread % LANES) * 8u < KEY_LEN;
        @unroll for (var head = 0u; head < HEADS; head++) {
            dots[head] += select(0.0, dot8(key, queries[octet][head]), is_inside);
        }
    }
    var scores = vec4(from_bits(MINUS_INFINITY_BITS));
    @unroll for (var head = 0u; head < HEADS; head++) {
        let score = capped(lanes_sum(dots[head]) * SCALE);
        let bias = mask((first_row + head) * CELLS + min(cell, end - 1u));
        if is_readable(cell, end, page) && bitcast<u32>(bias) != MINUS_INFINITY_BITS {
            scores[head] = fma(slope(first_row + head), bias, score);
        }
    }
    return scores;
}

fn attend(start: u32, end: u32) {
    var own_pages = pages_of_round(start, end);
    var next_pages = pages_of_round(start + ROUND_KEYS, end);
    request_keys(start, end, own_pages);
    if !LOADS_LATE {
        request_values(start, end, own_pages);
    }
    for (var base = start; base < end; base += ROUND_KEYS) {
        let later_pages = pages_of_round(base + 2u * ROUND_KEYS, end);
        var scores: array<vec4<f32>, AHEAD>;
        var raised = largest;
        @unroll for (var i = 0u; i < AHEAD; i++) {
            scores[i] = scores_of(i, own_cell(base, i), end, own_pages[i]);
            raised = max(raised, scores[i]);
        }
        // With LOADS_LATE, only the keys or the values are in flight at any time.
        if LOADS_LATE {
            request_values(base, end, own_pages);
        } else {
            request_keys(base + ROUND_KEYS, end, next_pages);
        }

        let decay = exp(largest - raised);
        largest = raised;
        totals *= decay;
        @unroll for (var i = 0u; i < VALUE_OCTETS * HEADS; i++) {
            sums[i / HEADS][i % HEADS] *= decay[i % HEADS];
        }
        @unroll for (var i = 0u; i < AHEAD; i++) {
            let weights = exp(scores[i] - largest);
            totals += weights;
            @unroll for (var octet = 0u; octet < VALUE_OCTETS; octet++) {
                let column = own_column(octet, VALUE_LEN);
                let packed = values_in_flight[i][octet];
                let value = values_octet(packed, column / values_RUN, column % values_RUN / 8u);
                @unroll for (var head = 0u; head < HEADS; head++) {
                    // A hidden cell may hold Inf or NaN, which a weight of 0 would not silence.
                    let is_shown = !MASKED || bitcast<u32>(scores[i][head]) != MINUS_INFINITY_BITS;
                    if is_readable(own_cell(base, i), end, own_pages[i]) && is_shown {
                        sums[octet][head] = add_scaled(sums[octet][head], value, weights[head]);
                    }
                }
            }
        }
        if LOADS_LATE {
            request_keys(base + ROUND_KEYS, end, next_pages);
        } else {
            request_values(base + ROUND_KEYS, end, next_pages);
        }
        own_pages = next_pages;
        next_pages = later_pages;
    }
}

fn share_with_workgroup() {
    let team = thread / LANES;
    if thread % LANES == 0u {
        team_largest[team] = largest;
        team_totals[team] = totals;
    }
    @unroll for (var i = 0u; i < VALUE_OCTETS * HEADS * 2u; i++) {
        let head = i / 2u % HEADS;
        let octet = i / 2u / HEADS;
        let quad = (octet * LANES + thread % LANES) * 2u + i % 2u;
        if quad < VALUE_QUADS {
            team_sums[team][head * VALUE_QUADS + quad] = sums[octet][head][i % 2u];
        }
    }
    workgroupBarrier();
}

// `item` numbers the output quads of all the workgroup's heads.
fn merge_teams(item: u32) -> Partial {
    let head = item / VALUE_QUADS;
    var merged = Partial(-FLOAT_MAX, 0.0, vec4(0.0));
    // Short heads make for over a hundred teams, which unrolled take a driver seconds to compile.
    const BURST = min(TEAMS, 16u);
    for (var base = 0u; base < TEAMS; base += BURST) {
        @unroll for (var i = 0u; i < BURST; i++) {
            merged.largest = max(merged.largest, team_largest[base + i][head]);
        }
    }
    for (var base = 0u; base < TEAMS; base += BURST) {
        @unroll for (var i = 0u; i < BURST; i++) {
            let weight = exp(team_largest[base + i][head] - merged.largest);
            merged.total += team_totals[base + i][head] * weight;
            merged.sums += team_sums[base + i][item] * weight;
        }
    }
    return merged;
}

fn emit_item(item: u32, whole: Partial) {
    let row = first_row + item / VALUE_QUADS;
    let column = item % VALUE_QUADS * 4u;
    let results = whole.sums * conclude(row, whole.largest, whole.total, column == 0u);
    emit_quad(row, column, results);
    stage_quad(row * VALUE_LEN + column, results);
}

fn run(group: u32) {
    // The splits that a short range leaves idle come last, and end at once.
    let jobs = BATCHES * QUERIES * all_heads() / HEADS;
    let job = group % jobs;
    let split = group / jobs;
    first_row = job * HEADS;
    batch = first_row / (QUERIES * all_heads()) % BATCHES;
    key_head = first_row % all_heads() / GROUP_HEADS;
    @unroll for (var i = 0u; i < KEY_OCTETS * HEADS; i++) {
        let row = first_row + i % HEADS;
        let column = (i / HEADS * LANES + thread % LANES) * 8u;
        let octet = mat2x4(query_quad(row, column), query_quad(row, column + 4u));
        queries[i / HEADS][i % HEADS] = octet;
    }

    let range = visible(first_row / all_heads() - batch * QUERIES);
    let rounds = div_ceil(range.y - range.x, ROUND_KEYS);
    let split_rounds = max(div_ceil(rounds, SPLITS), LEAST_ROUNDS);
    let busy_splits = max(div_ceil(rounds, split_rounds), 1u);
    if split >= busy_splits || (ONLY_MERGES && busy_splits == 1u) {
        return;
    }
    largest = vec4(-FLOAT_MAX);
    let start = range.x + split * split_rounds * ROUND_KEYS;
    if rounds > 0u && !ONLY_MERGES {
        attend(start, min(start + split_rounds * ROUND_KEYS, range.y));
    }

    share_with_workgroup();
    if busy_splits > 1u {
        merge_splits(job, split, busy_splits);
        return;
    }
    for (var item = thread; item < HEADS * VALUE_QUADS; item += THREADS) {
        emit_item(item, merge_teams(item));
    }
}
