// Inf and NaN among the values of `tile.wgsl`. A matrix product cannot skip a cell, and a weight of
// 0 would not silence them. So in a tile that some row sees only in part they become zeros, and at
// the end each row adds those that it does see. Other rows get the bits that they would without them.

@uses attention/pages, attention/problem, attention/tile;
@requires const TILE_KEYS, VALUE_LEN, values_RUN: u32;
@requires alias values_Packed;
@requires fn group_max, group_min(value: u32) -> u32;
@requires fn values_start(row: u32) -> u32;
@requires fn values_fetch(start: u32, run: u32) -> values_Packed;
@requires fn values_octet(packed: values_Packed, run: u32, octet: u32) -> mat2x4<f32>;
@requires fn tile_line(cell: u32) -> u32;
@requires fn mask(index: u32) -> f32;

// The keys that are in the range of every row.
var<private> common_range: vec2<u32>;
// From the first to the last cell in which something became zero.
var<private> tainted: vec2<u32>;

fn watch_for_non_finite() {
    common_range = subgroupBroadcastFirst(vec2(group_max(spoken_range().x), group_min(spoken_range().y)));
    tainted = vec2(NOWHERE, 0u);
}

fn is_partly_hidden(base: u32) -> bool {
    return MASKED || base < common_range.x || base + TILE_KEYS > common_range.y;
}

// These two look at the octets that this thread has just put in the tile.
fn has_non_finite() -> bool {
    var marks = vec4(0u);
    @unroll for (var i = 0u; i < VALUE_LOADS; i++) {
        marks |= mark_non_finite(loaded_values(i));
    }
    return any(marks != vec4(0u));
}

fn zero_non_finite(base: u32) {
    for (var octet = thread; octet < TILE_KEYS * VALUE_LEN / 8u; octet += THREADS) {
        let cell = octet / (VALUE_LEN / 8u);
        let at = tile_line(cell) * VALUE_PITCH + octet % (VALUE_LEN / 8u);
        let halves = bitcast<vec4<u32>>(value_tile[at]);
        let marks = mark_non_finite(halves);
        if any(marks != vec4(0u)) {
            tainted = vec2(min(tainted.x, base + cell), max(tainted.y, base + cell + 1u));
            value_tile[at] = bitcast<vec4<f32>>(halves & ~((marks >> vec4(15u)) * 0xffffu));
        }
    }
}

// Widens `tainted` to all that the workgroup found.
fn settle_tainted() {
    tainted = vec2(group_min(tainted.x), group_max(tainted.y));
}

// Four results of a row, plus the Inf and NaN that it sees in their columns.
fn with_non_finite(results: vec4<f32>, row: Row, column: u32) -> vec4<f32> {
    var sums = results;
    let end = min(tainted.y, row.range.y);
    // NaN is final, which keeps this short where every value is one.
    for (var cell = max(tainted.x, row.range.x); cell < end && !all(are_nan(sums)); cell++) {
        let run = column / values_RUN;
        let page = page_of(cell, end);
        let packed = values_fetch(values_start(row_in_page(page, cell)), run);
        let octet = values_octet(packed, run, column % values_RUN / 8u);
        let quad = select(octet[0], octet[1], column % 8u == 4u);
        if is_in_pool(page) && bitcast<u32>(mask(row.index * CELLS + cell)) != MINUS_INFINITY_BITS {
            sums += select(quad, vec4(0.0), are_finite(quad));
        }
    }
    return sums;
}
