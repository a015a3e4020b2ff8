// Inf and NaN among the values of `tile.wgsl`. A matrix product cannot skip a cell, and a weight of
// 0 would not silence them. So in a tile that some row sees only in part they become zeros, and at
// the end each row adds those that it does see. Other rows get the bits that they would without them.

// The keys that are in the range of every row.
var<private> common_range: vec2<u32>;
// From the first to the last cell in which something became zero.
var<private> tainted: vec2<u32>;

fn watch_for_non_finite() {
    common_range = vec2(group_max(range.x), group_min(range.y));
    tainted = vec2(NOWHERE, 0u);
}

fn is_partly_hidden(base: u32) -> bool {
    return MASKED || base < common_range.x || base + TILE_KEYS > common_range.y;
}

fn without_non_finite(halves: vec4<u32>, cell: u32) -> vec4<u32> {
    let marks = mark_non_finite(halves);
    if all(marks == vec4(0u)) {
        return halves;
    }
    tainted = vec2(min(tainted.x, cell), max(tainted.y, cell + 1u));
    return halves & ~((marks >> vec4(15u)) * 0xffffu);
}

// Narrows `tainted` to what this lane's row may see, of all that the workgroup found.
fn settle_tainted() {
    tainted = vec2(max(group_min(tainted.x), range.x), min(group_max(tainted.y), range.y));
}

// Four results of a row, plus the Inf and NaN that it sees in their columns.
fn with_non_finite(results: vec4<f32>, row: u32, column: u32) -> vec4<f32> {
    var sums = results;
    // NaN is final, which keeps this short where every value is one.
    for (var cell = tainted.x; cell < tainted.y && !all(are_nan(sums)); cell++) {
        let run = column / values_RUN;
        let packed = values_fetch(values_start(cell_row(cell)), run);
        let octet = values_octet(packed, run, column % values_RUN / 8u);
        let quad = select(octet[0], octet[1], column % 8u == 4u);
        if bitcast<u32>(mask(row * CELLS + cell)) != MINUS_INFINITY_BITS {
            sums += select(quad, vec4(0.0), are_finite(quad));
        }
    }
    return sums;
}
