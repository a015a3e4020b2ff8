// Flash attention on cooperative matrices, for many queries.
//
// A workgroup takes TILE_ROWS (query, head) pairs that share a key head, SIDE for each subgroup,
// and walks their keys TILE_KEYS at a time. The layout of a cooperative matrix is opaque, so the
// scores pass through a patch of shared memory, where ROW_LANES lanes do each row's softmax.

@uses attention/pages, attention/problem, attention/spans, common/matrices;
@requires const SIDE, TILE_KEYS, KEY_LEN, VALUE_LEN, keys_RUN, values_RUN: u32;
@requires const keys_HEADROOM, values_HEADROOM: f32;
@requires alias Sums, keys_Packed, values_Packed, Left, LeftBits, RightBits;
@requires fn keys_start, values_start(row: u32) -> u32;
@requires fn keys_fetch(start: u32, run: u32) -> keys_Packed;
@requires fn values_fetch(start: u32, run: u32) -> values_Packed;
@requires fn keys_halves(packed: keys_Packed, run: u32, octet: u32) -> vec4<u32>;
@requires fn values_halves(packed: values_Packed, run: u32, octet: u32) -> vec4<u32>;
@requires fn watch_for_non_finite, settle_tainted();
@requires fn is_partly_hidden(base: u32) -> bool;
@requires fn has_non_finite() -> bool;
@requires fn zero_non_finite(base: u32);
@requires fn with_non_finite(results: vec4<f32>, row: u32, column: u32) -> vec4<f32>;
@requires fn apply_mask(row: u32);
@requires fn query_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn request_mask(row: u32, base: u32);
@requires fn settle_mask(base: u32, span: vec2<u32>) -> u32;
@requires fn emit_quad(row: u32, column: u32, r0: vec4<f32>);
@intrinsic fn multiply_elements(a: Sums, b: Sums) -> Sums;

const SUBGROUPS = THREADS / SUBGROUP;
const TILE_ROWS = SUBGROUPS * SIDE;
const ROW_LANES = SUBGROUP / SIDE;
const LANE_OCTETS = TILE_KEYS / 8u / ROW_LANES;

// Pitches are in 16-byte units. One of padding puts neighbouring rows in different banks.
const KEY_PITCH = KEY_LEN / 8u + 1u;
const VALUE_PITCH = VALUE_LEN / 8u + 1u;
const SCORE_PITCH = TILE_KEYS / 4u + 1u;
const KEY_LOADS = (TILE_KEYS * KEY_LEN / 8u + THREADS - 1u) / THREADS;
const VALUE_LOADS = (TILE_KEYS * VALUE_LEN / 8u + THREADS - 1u) / THREADS;

// Rescaling the sums is slow, so a row's shift may lag this far behind its largest score. The
// weights then reach e^8, well inside f16's range.
const SLACK = 8.0;

var<workgroup> key_tile: array<vec4<f32>, TILE_KEYS * KEY_PITCH>;
var<workgroup> value_tile: array<vec4<f32>, TILE_KEYS * VALUE_PITCH>;
var<workgroup> patches: array<vec4<f32>, TILE_ROWS * SCORE_PITCH>;

var<private> keys_in_flight: array<keys_Packed, KEY_LOADS>;
var<private> values_in_flight: array<values_Packed, VALUE_LOADS>;

// This lane's row: its keys, the factor on its dot products, and its share of the softmax.
var<private> range: vec2<u32>;
var<private> dot_factor: f32;
var<private> shift: f32;
var<private> total: f32;
var<private> scores: array<vec4<f32>, LANE_OCTETS * 2u>;

// Where the subgroup's patch starts, and this lane's row of it. Neighbouring lanes take
// neighbouring rows, which keeps them in different banks.
fn patch_start() -> u32 {
    return subgroup * SIDE * SCORE_PITCH;
}

fn patch_row() -> u32 {
    return patch_start() + thread % SIDE * SCORE_PITCH;
}

// Which of its row's lanes this is.
fn row_lane() -> u32 {
    return thread % SUBGROUP / SIDE;
}

fn first_own_key() -> u32 {
    return row_lane() * LANE_OCTETS * 8u;
}

fn row_max(value: f32) -> f32 {
    var result = value;
    @unroll for (var bit = 0u; bit < countTrailingZeros(ROW_LANES); bit++) {
        result = max(result, subgroupShuffleXor(result, SIDE << bit));
    }
    return result;
}

fn row_sum(value: f32) -> f32 {
    var result = value;
    @unroll for (var bit = 0u; bit < countTrailingZeros(ROW_LANES); bit++) {
        result += subgroupShuffleXor(result, SIDE << bit);
    }
    return result;
}

// Cells past the end repeat the last one, so nothing after the span is ever read.
fn request(base: u32, end: u32) {
    @unroll for (var i = 0u; i < KEY_LOADS; i++) {
        let octet = i * THREADS + thread;
        let start = keys_start(cell_row(min(base + octet / (KEY_LEN / 8u), end - 1u)));
        keys_in_flight[i] = keys_fetch(start, octet * 8u % KEY_LEN / keys_RUN);
    }
    @unroll for (var i = 0u; i < VALUE_LOADS; i++) {
        let octet = i * THREADS + thread;
        let start = values_start(cell_row(min(base + octet / (VALUE_LEN / 8u), end - 1u)));
        values_in_flight[i] = values_fetch(start, octet * 8u % VALUE_LEN / values_RUN);
    }
}

fn commit(base: u32, seen_keys: u32, is_shown: bool) {
    @unroll for (var i = 0u; i < KEY_LOADS; i++) {
        let cell = (i * THREADS + thread) / (KEY_LEN / 8u);
        let column = (i * THREADS + thread) * 8u % KEY_LEN;
        if cell < TILE_KEYS {
            let halves = keys_halves(keys_in_flight[i], column / keys_RUN, column % keys_RUN / 8u);
            key_tile[cell * KEY_PITCH + column / 8u] = bitcast<vec4<f32>>(halves);
        }
    }
    @unroll for (var i = 0u; i < VALUE_LOADS; i++) {
        let cell = (i * THREADS + thread) / (VALUE_LEN / 8u);
        let column = (i * THREADS + thread) * 8u % VALUE_LEN;
        if cell < TILE_KEYS {
            let packed = values_in_flight[i];
            var halves = values_halves(packed, column / values_RUN, column % values_RUN / 8u);
            halves = select(halves, vec4(0u), MASKED && (seen_keys >> cell) % 2u == 0u);
            value_tile[cell * VALUE_PITCH + column / 8u] = bitcast<vec4<f32>>(halves);
        }
    }
    if is_shown && is_partly_hidden(base) && has_non_finite() {
        zero_non_finite(base);
    }
}

// Takes this lane's scores from the patch, and returns the largest of its row.
fn read_scores(row: u32, base: u32, span: vec2<u32>) -> f32 {
    let first = base + first_own_key();
    let seen = within_span(range, span);
    let sees_all = first >= seen.x && first + LANE_OCTETS * 8u <= seen.y;
    @unroll for (var quad = 0u; quad < LANE_OCTETS * 2u; quad++) {
        let dots = patches[patch_row() + row_lane() * LANE_OCTETS * 2u + quad];
        scores[quad] = capped_4(dots * dot_factor);
    }
    if MASKED {
        apply_mask(row);
    } else if !sees_all {
        @unroll for (var quad = 0u; quad < LANE_OCTETS * 2u; quad++) {
            let is_seen = are_within(first + quad * 4u + QUAD, seen);
            scores[quad] = hide(scores[quad], is_seen);
        }
    }
    var largest = -FLOAT_MAX;
    @unroll for (var quad = 0u; quad < LANE_OCTETS * 2u; quad++) {
        largest = max(largest, max4(scores[quad]));
    }
    return row_max(largest);
}

fn write_weights() {
    @unroll for (var octet = 0u; octet < LANE_OCTETS; octet++) {
        let weights = mat2x4(exp(scores[octet * 2u] - shift), exp(scores[octet * 2u + 1u] - shift));
        total += sum4(weights[0] + weights[1]);
        let at = patch_row() + row_lane() * LANE_OCTETS + octet;
        patches[at] = bitcast<vec4<f32>>(pack_octet(weights));
    }
}

// A matrix whose every row holds the value of that row's lanes.
fn by_row(value: f32) -> Sums {
    for (var quad = row_lane(); quad < SIDE / 4u; quad += ROW_LANES) {
        patches[patch_row() + quad] = vec4(value);
    }
    subgroupBarrier();
    let matrix = coopLoadT<Sums>(&patches[patch_start()], SCORE_PITCH);
    subgroupBarrier();
    return matrix;
}

fn run(group: u32) {
    let pair = take_pairs(group, TILE_ROWS) + subgroup * SIDE + thread % SIDE;
    let is_live = pair < all_pairs();
    let row = pair_row(min(pair, all_pairs() - 1u));
    range = visible(min(pair, all_pairs() - 1u) / GROUP_HEADS);
    let pitch = SCORE_PITCH;

    // The query is scaled into f16's range, and passes through the patch one fragment at a time.
    var largest = 0.0;
    @unroll for (var quad = 0u; quad < KEY_LEN / 4u / ROW_LANES; quad++) {
        largest = max(largest, max4(abs(query_quad(row, (quad * ROW_LANES + row_lane()) * 4u))));
    }
    let query_scale = half_range_factor(row_max(largest));
    dot_factor = SCALE * keys_HEADROOM / query_scale;
    var queries: array<Left, KEY_LEN / SIDE>;
    @unroll for (var k = 0u; k < KEY_LEN / SIDE; k++) {
        for (var octet = row_lane(); octet < SIDE / 8u; octet += ROW_LANES) {
            let column = k * SIDE + octet * 8u;
            let values = mat2x4(query_quad(row, column), query_quad(row, column + 4u));
            patches[patch_row() + octet] = bitcast<vec4<f32>>(pack_octet(values * query_scale));
        }
        subgroupBarrier();
        queries[k] = left_from_bits(coopLoadT<LeftBits>(&patches[patch_start()], SCORE_PITCH));
        subgroupBarrier();
    }

    var sums: array<Sums, VALUE_LEN / SIDE>;
    shift = -FLOAT_MAX;
    watch_for_non_finite();
    for (var span = next_span(range, 0u); span.x != NOWHERE; span = next_span(range, span.y)) {
        // A mask is read in aligned quads.
        let first = open_pages(span, TILE_KEYS);
        let start = select(first, first / 4u * 4u, MASKED);
        request(start, span.y);
        if MASKED {
            request_mask(row, start);
        }
        for (var base = start; base < span.y; base += TILE_KEYS) {
            let is_shown = turn_page(base, span.y, TILE_KEYS);
            var seen_keys = 0u;
            if MASKED {
                seen_keys = settle_mask(base, span);
            }
            workgroupBarrier();
            commit(base, seen_keys, is_shown);
            workgroupBarrier();
            request(base + TILE_KEYS, span.y);
            if MASKED && (seen_keys == 0u || !is_shown) {
                request_mask(row, base + TILE_KEYS);
                continue;
            }
            if !is_shown {
                continue;
            }

            @unroll for (var n = 0u; n < TILE_KEYS / SIDE; n++) {
                var dots = Sums();
                @unroll for (var k = 0u; k < KEY_LEN / SIDE; k++) {
                    let at = n * SIDE * KEY_PITCH + k * (SIDE / 8u);
                    let fragment = right_from_bits(coopLoad<RightBits>(&key_tile[at], KEY_PITCH));
                    dots = coopMultiplyAdd(queries[k], fragment, dots);
                }
                let corner = &patches[patch_start() + n * (SIDE / 4u)];
                let fragment = dots;
                coopStoreT(fragment, corner, pitch);
            }
            subgroupBarrier();
            let row_largest = read_scores(row, base, span);
            subgroupBarrier();
            if MASKED {
                request_mask(row, base + TILE_KEYS);
            }

            // A row's shift follows its own scores alone, so that no other row changes its rounding.
            let has_risen = row_largest > shift + SLACK;
            if subgroupMax(u32(has_risen)) == 1u {
                let decay = select(1.0, exp(shift - row_largest), has_risen);
                shift = select(shift, row_largest, has_risen);
                total *= decay;
                let decays = by_row(decay);
                @unroll for (var n = 0u; n < VALUE_LEN / SIDE; n++) {
                    sums[n] = multiply_elements(sums[n], decays);
                }
            }
            write_weights();
            subgroupBarrier();

            @unroll for (var k = 0u; k < TILE_KEYS / SIDE; k++) {
                let corner = patch_start() + k * (SIDE / 8u);
                let weights = left_from_bits(coopLoadT<LeftBits>(&patches[corner], SCORE_PITCH));
                @unroll for (var n = 0u; n < VALUE_LEN / SIDE; n++) {
                    let at = k * SIDE * VALUE_PITCH + n * (SIDE / 8u);
                    let fragment = right_from_bits(coopLoadT<RightBits>(&value_tile[at], VALUE_PITCH));
                    sums[n] = coopMultiplyAdd(weights, fragment, sums[n]);
                }
            }
        }
    }

    settle_tainted();
    let factor = conclude(row, shift, row_sum(total), is_live && row_lane() == 0u) * values_HEADROOM;
    @unroll for (var n = 0u; n < VALUE_LEN / SIDE; n++) {
        let corner = &patches[patch_start()];
        let fragment = sums[n];
        subgroupBarrier();
        coopStoreT(fragment, corner, pitch);
        subgroupBarrier();
        for (var quad = row_lane(); is_live && quad < SIDE / 4u; quad += ROW_LANES) {
            let column = n * SIDE + quad * 4u;
            emit_quad(row, column, with_non_finite(patches[patch_row() + quad] * factor, row, column));
        }
    }
}
