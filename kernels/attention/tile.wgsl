// Flash attention on cooperative matrices, for many queries.
//
// A workgroup takes TILE_ROWS (query, head) pairs that share a key head, SIDE for each subgroup,
// and walks their keys TILE_KEYS at a time. For the softmax, ROW_LANES lanes that are LANE_STRIDE
// apart share OWN_ROWS rows. A `scores_in_*.wgsl` says which, and moves the numbers between the
// matrices and those lanes.
//
// Where a head is too long for one subgroup's registers, SLICES neighbouring subgroups share their
// rows. Each multiplies a slice of the keys' columns and of the values', and their dots are added.

@uses attention/pages, attention/problem, attention/spans, common/matrices;
@requires const SIDE, TILE_KEYS, KEY_LEN, VALUE_LEN, keys_RUN, values_RUN: u32;
@requires const OWN_ROWS, ROW_LANES, LANE_STRIDE, PATCH_PITCH, SLICES: u32;
@requires const keys_HEADROOM, values_HEADROOM: f32;
@requires alias Sums, keys_Packed, values_Packed, Left, LeftBits, RightBits;
@requires fn keys_start, values_start(row: u32) -> u32;
@requires fn keys_fetch(start: u32, run: u32) -> keys_Packed;
@requires fn values_fetch(start: u32, run: u32) -> values_Packed;
@requires fn keys_halves(packed: keys_Packed, run: u32, octet: u32) -> vec4<u32>;
@requires fn values_halves(packed: values_Packed, run: u32, octet: u32) -> vec4<u32>;
@requires fn own_row(r: u32) -> u32; // among the subgroup's
@requires fn own_key(quad: u32) -> u32; // the first of four, among the tile's
@requires fn tile_line(cell: u32) -> u32;
@requires fn keep_dots(n: u32, dots: Sums);
@requires fn gather_dots(); // into `scores`
@requires fn by_row(values: array<f32, OWN_ROWS>) -> Sums;
@requires fn keep_weights(r: u32, octet: u32, weights: mat2x4<f32>);
@requires fn weight_fragment(k: u32) -> Left;
@requires fn watch_for_non_finite, settle_tainted();
@requires fn is_partly_hidden(base: u32) -> bool;
@requires fn has_non_finite() -> bool;
@requires fn zero_non_finite(base: u32);
@requires fn with_non_finite(results: vec4<f32>, row: Row, column: u32) -> vec4<f32>;
@requires fn query_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn request_mask(base: u32);
@requires fn settle_mask(base: u32, span: vec2<u32>) -> bool;
@requires fn apply_mask(r: u32);
@requires fn emit_quad(row: u32, column: u32, r0: vec4<f32>);
@intrinsic fn multiply_elements(a: Sums, b: Sums) -> Sums;

const SUBGROUPS = THREADS / SUBGROUP;
const TILE_ROWS = SUBGROUPS / SLICES * SIDE;
const KEY_FRAGMENTS = KEY_LEN / SLICES / SIDE;
const VALUE_FRAGMENTS = VALUE_LEN / SLICES / SIDE;
const LANE_QUADS = TILE_KEYS / 4u / ROW_LANES;

// Pitches are in 16-byte units. One of padding puts neighbouring rows in different banks.
const KEY_PITCH = KEY_LEN / 8u + 1u;
const VALUE_PITCH = VALUE_LEN / 8u + 1u;
const KEY_LOADS = (TILE_KEYS * KEY_LEN / 8u + THREADS - 1u) / THREADS;
const VALUE_LOADS = (TILE_KEYS * VALUE_LEN / 8u + THREADS - 1u) / THREADS;

// Rescaling the sums is slow, so a row's shift may lag this far behind its largest score. The
// weights then reach e^8, well inside f16's range.
const SLACK = 8.0;

var<workgroup> key_tile: array<vec4<f32>, TILE_KEYS * KEY_PITCH>;
var<workgroup> value_tile: array<vec4<f32>, TILE_KEYS * VALUE_PITCH>;
var<workgroup> patches: array<vec4<f32>, SUBGROUPS * SIDE * PATCH_PITCH>;

var<private> keys_in_flight: array<keys_Packed, KEY_LOADS>;
var<private> values_in_flight: array<values_Packed, VALUE_LOADS>;

// One of this lane's rows.
struct Row {
    index: u32, // in the queries, the mask and the output
    is_live: bool,
    range: vec2<u32>,
    dot_factor: f32,
    // The lane's share of the softmax.
    shift: f32,
    total: f32,
}

var<private> rows: array<Row, OWN_ROWS>;
var<private> scores: array<array<vec4<f32>, LANE_QUADS>, OWN_ROWS>;
var<private> queries: array<Left, KEY_FRAGMENTS>;
var<private> sums: array<Sums, VALUE_FRAGMENTS>;

// The first column of the subgroup's fragment `i`, of so many.
fn own_column(i: u32, fragments: u32) -> u32 {
    return (subgroup % SLICES * fragments + i) * SIDE;
}

// Where the subgroup's patch starts, and a row of it.
fn patch_start() -> u32 {
    return subgroup * SIDE * PATCH_PITCH;
}

fn patch_row(r: u32) -> u32 {
    return patch_start() + own_row(r) * PATCH_PITCH;
}

// Which of its rows' lanes this is.
fn row_lane() -> u32 {
    return thread / LANE_STRIDE % ROW_LANES;
}

fn row_max(value: f32) -> f32 {
    var result = value;
    @unroll for (var bit = 0u; bit < countTrailingZeros(ROW_LANES); bit++) {
        result = max(result, subgroupShuffleXor(result, LANE_STRIDE << bit));
    }
    return result;
}

fn row_sum(value: f32) -> f32 {
    var result = value;
    @unroll for (var bit = 0u; bit < countTrailingZeros(ROW_LANES); bit++) {
        result += subgroupShuffleXor(result, LANE_STRIDE << bit);
    }
    return result;
}

// The range of a row for which this lane speaks. Every row has such a lane.
fn spoken_range() -> vec2<u32> {
    return select(rows[0].range, rows[OWN_ROWS - 1u].range, row_lane() % 2u == 1u);
}

// An octet that a thread loads of a tile.
struct Load {
    exists: bool,
    cell: u32,
    line: u32,
    column: u32,
}

// Load `i` of a tile with rows of `len`. Where the rows come out even, all of a thread's loads lie at
// constant distances, and need no register each: `tile_line` only permutes bits.
fn own_load(i: u32, len: u32) -> Load {
    let octets = len / 8u;
    let cell = (i * THREADS + thread) / octets;
    let exists = (i + 1u) * THREADS <= TILE_KEYS * octets || cell < TILE_KEYS;
    if THREADS % octets != 0u {
        return Load(exists, cell, tile_line(cell), (i * THREADS + thread) % octets * 8u);
    }
    let cells = vec2(i * THREADS, thread) / octets;
    return Load(exists, cells.x + cells.y, tile_line(cells.x) + tile_line(cells.y), thread % octets * 8u);
}

// Tiles past the end repeat the last one, and so do cells.
fn tile_row(base: u32) -> u32 {
    return cell_row(min(base, (CELLS - 1u) / TILE_KEYS * TILE_KEYS));
}

fn cell_in_tile(base: u32, load: Load) -> u32 {
    let last = select((CELLS - 1u) % TILE_KEYS, TILE_KEYS - 1u, base + TILE_KEYS <= CELLS);
    return select(min(load.cell, last), load.cell, CELLS % TILE_KEYS == 0u && load.exists);
}

fn request_keys(base: u32) {
    let stride = keys_start(KEY_HEADS) - keys_start(0u);
    @unroll for (var i = 0u; i < KEY_LOADS; i++) {
        let load = own_load(i, KEY_LEN);
        let start = keys_start(tile_row(base)) + cell_in_tile(base, load) * stride;
        keys_in_flight[i] = keys_fetch(start, load.column / keys_RUN);
    }
}

fn request_values(base: u32) {
    let stride = values_start(KEY_HEADS) - values_start(0u);
    @unroll for (var i = 0u; i < VALUE_LOADS; i++) {
        let load = own_load(i, VALUE_LEN);
        let start = values_start(tile_row(base)) + cell_in_tile(base, load) * stride;
        values_in_flight[i] = values_fetch(start, load.column / values_RUN);
    }
}

fn commit_keys() {
    @unroll for (var i = 0u; i < KEY_LOADS; i++) {
        let load = own_load(i, KEY_LEN);
        if load.exists {
            let halves = keys_halves(keys_in_flight[i], load.column / keys_RUN, load.column % keys_RUN / 8u);
            key_tile[load.line * KEY_PITCH + load.column / 8u] = bitcast<vec4<f32>>(halves);
        }
    }
}

fn loaded_values(i: u32) -> vec4<u32> {
    let column = own_load(i, VALUE_LEN).column;
    return values_halves(values_in_flight[i], column / values_RUN, column % values_RUN / 8u);
}

fn commit_values(base: u32, is_shown: bool) {
    @unroll for (var i = 0u; i < VALUE_LOADS; i++) {
        let load = own_load(i, VALUE_LEN);
        if load.exists {
            value_tile[load.line * VALUE_PITCH + load.column / 8u] = bitcast<vec4<f32>>(loaded_values(i));
        }
    }
    if (!is_shown || is_partly_hidden(base)) && has_non_finite() {
        zero_non_finite(base);
    }
}

// Each query is scaled into f16's range, and passes through the patch one fragment at a time.
fn load_queries() {
    const LANE_OCTETS = (SIDE / 8u + ROW_LANES - 1u) / ROW_LANES;
    var scales: array<f32, OWN_ROWS>;
    @unroll for (var r = 0u; r < OWN_ROWS; r++) {
        var largest = 0.0;
        @unroll for (var quad = 0u; quad < KEY_LEN / 4u / ROW_LANES; quad++) {
            let values = query_quad(rows[r].index, (quad * ROW_LANES + row_lane()) * 4u);
            largest = max(largest, max4(abs(values)));
        }
        scales[r] = half_range_factor(row_max(largest));
        rows[r].dot_factor = SCALE * keys_HEADROOM / scales[r];
    }
    @unroll for (var k = 0u; k < KEY_FRAGMENTS; k++) {
        // Lanes without an octet of their own repeat another's, so that no load has a condition.
        @unroll for (var i = 0u; i < OWN_ROWS * LANE_OCTETS; i++) {
            let r = i / LANE_OCTETS;
            let place = i % LANE_OCTETS * ROW_LANES + row_lane();
            let column = own_column(k, KEY_FRAGMENTS) + place * 8u % SIDE;
            let values = mat2x4(query_quad(rows[r].index, column), query_quad(rows[r].index, column + 4u));
            patches[patch_row(r) + place] = bitcast<vec4<f32>>(pack_octet(values * scales[r]));
        }
        subgroupBarrier();
        queries[k] = left_from_bits(coopLoadT<LeftBits>(&patches[patch_start()], PATCH_PITCH));
        subgroupBarrier();
    }
}

fn multiply_keys() {
    @unroll for (var n = 0u; n < TILE_KEYS / SIDE; n++) {
        var dots = Sums();
        @unroll for (var k = 0u; k < KEY_FRAGMENTS; k++) {
            let at = n * SIDE * KEY_PITCH + own_column(k, KEY_FRAGMENTS) / 8u;
            let fragment = right_from_bits(coopLoad<RightBits>(&key_tile[at], KEY_PITCH));
            dots = coopMultiplyAdd(queries[k], fragment, dots);
        }
        keep_dots(n, dots);
    }
    gather_dots();
}

// The part of a row's range that a span covers. Its first and last tiles may reach beyond it.
fn range_in(r: u32, span: vec2<u32>) -> vec2<u32> {
    return vec2(max(rows[r].range.x, span.x), min(rows[r].range.y, span.y));
}

// Turns this lane's dot products into scores.
fn score(base: u32, span: vec2<u32>) {
    var sees_all = true;
    @unroll for (var r = 0u; r < OWN_ROWS; r++) {
        @unroll for (var quad = 0u; quad < LANE_QUADS; quad++) {
            scores[r][quad] = capped_4(scores[r][quad] * rows[r].dot_factor);
        }
        if MASKED {
            apply_mask(r);
        }
        let seen = range_in(r, span);
        sees_all &= (base >= seen.x) & (base + TILE_KEYS <= seen.y);
    }
    if !MASKED && !subgroupAll(sees_all) {
        @unroll for (var i = 0u; i < OWN_ROWS * LANE_QUADS; i++) {
            let r = i / LANE_QUADS;
            let is_seen = are_within(base + own_key(i % LANE_QUADS) + QUAD, range_in(r, span));
            scores[r][i % LANE_QUADS] = hide(scores[r][i % LANE_QUADS], is_seen);
        }
    }
}

// A row's shift follows its own scores alone, so that no other row changes its rounding.
fn raise_shifts() {
    var largest: array<f32, OWN_ROWS>;
    var has_risen = false;
    @unroll for (var r = 0u; r < OWN_ROWS; r++) {
        largest[r] = -FLOAT_MAX;
        @unroll for (var quad = 0u; quad < LANE_QUADS; quad++) {
            largest[r] = max(largest[r], max4(scores[r][quad]));
        }
        has_risen |= largest[r] > rows[r].shift + SLACK;
    }
    if !subgroupAny(has_risen) {
        return;
    }
    var decays: array<f32, OWN_ROWS>;
    @unroll for (var r = 0u; r < OWN_ROWS; r++) {
        let row_largest = row_max(largest[r]);
        let rises = row_largest > rows[r].shift + SLACK;
        decays[r] = select(1.0, exp(rows[r].shift - row_largest), rises);
        rows[r].shift = select(rows[r].shift, row_largest, rises);
        rows[r].total *= decays[r];
    }
    let factors = by_row(decays);
    @unroll for (var n = 0u; n < VALUE_FRAGMENTS; n++) {
        sums[n] = multiply_elements(sums[n], factors);
    }
}

fn weigh() {
    @unroll for (var r = 0u; r < OWN_ROWS; r++) {
        @unroll for (var octet = 0u; octet < LANE_QUADS / 2u; octet++) {
            let shift = rows[r].shift;
            let weights = mat2x4(exp(scores[r][octet * 2u] - shift), exp(scores[r][octet * 2u + 1u] - shift));
            rows[r].total += sum4(weights[0] + weights[1]);
            keep_weights(r, octet, weights);
        }
    }
}

fn multiply_values() {
    @unroll for (var k = 0u; k < TILE_KEYS / SIDE; k++) {
        let weights = weight_fragment(k);
        @unroll for (var n = 0u; n < VALUE_FRAGMENTS; n++) {
            let at = k * SIDE * VALUE_PITCH + own_column(n, VALUE_FRAGMENTS) / 8u;
            let fragment = right_from_bits(coopLoadT<RightBits>(&value_tile[at], VALUE_PITCH));
            sums[n] = coopMultiplyAdd(weights, fragment, sums[n]);
        }
    }
}

// The keys are replaced while others still read the values, and the other way round.
fn walk(span: vec2<u32>) {
    let start = open_pages(span, TILE_KEYS) / TILE_KEYS * TILE_KEYS;
    request_keys(start);
    request_values(start);
    if MASKED {
        request_mask(start);
    }
    for (var base = start; base < span.y; base += TILE_KEYS) {
        // A hidden page is rare, and a branch around it would slow every tile down.
        let is_shown = turn_page(base, span.y, TILE_KEYS);
        let shown_span = select(vec2(0u), span, is_shown);
        let is_seen = !MASKED || subgroupAny(settle_mask(base, shown_span));
        commit_keys();
        request_keys(base + TILE_KEYS);
        workgroupBarrier();
        if is_seen {
            multiply_keys();
            score(base, shown_span);
            raise_shifts();
            weigh();
            commit_values(base, is_shown);
        }
        request_values(base + TILE_KEYS);
        if MASKED {
            request_mask(base + TILE_KEYS);
        }
        workgroupBarrier();
        if is_seen {
            multiply_values();
        }
    }
}

fn emit_rows() {
    settle_tainted();
    var factors: array<f32, OWN_ROWS>;
    @unroll for (var r = 0u; r < OWN_ROWS; r++) {
        let row = rows[r];
        let stores = row.is_live && row_lane() == 0u && subgroup % SLICES == 0u;
        factors[r] = conclude(row.index, row.shift, row_sum(row.total), stores) * values_HEADROOM;
    }
    let pitch = PATCH_PITCH;
    @unroll for (var n = 0u; n < VALUE_FRAGMENTS; n++) {
        let corner = &patches[patch_start()];
        let fragment = sums[n];
        subgroupBarrier();
        coopStoreT(fragment, corner, pitch);
        subgroupBarrier();
        @unroll for (var r = 0u; r < OWN_ROWS; r++) {
            for (var quad = row_lane(); rows[r].is_live && quad < SIDE / 4u; quad += ROW_LANES) {
                let column = own_column(n, VALUE_FRAGMENTS) + quad * 4u;
                let results = patches[patch_row(r) + quad] * factors[r];
                emit_quad(rows[r].index, column, with_non_finite(results, rows[r], column));
            }
        }
    }
}

fn run(group: u32) {
    let first_pair = take_pairs(group, TILE_ROWS) + subgroup / SLICES * SIDE;
    @unroll for (var r = 0u; r < OWN_ROWS; r++) {
        let pair = min(first_pair + own_row(r), all_pairs() - 1u);
        let is_live = first_pair + own_row(r) < all_pairs();
        rows[r] = Row(pair_row(pair), is_live, visible(pair / GROUP_HEADS), 0.0, -FLOAT_MAX, 0.0);
    }
    load_queries();
    watch_for_non_finite();
    for (var span = next_span(spoken_range(), 0u); span.x != NOWHERE; span = next_span(spoken_range(), span.y)) {
        walk(span);
    }
    emit_rows();
}
