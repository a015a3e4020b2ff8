// Inf and NaN among the values of `tile.wgsl`. A matrix product cannot skip a cell, and a weight of
// 0 would not silence them. So in a tile that some row sees only in part, each row first adds those
// that it does see, and then they become zeros. Other rows get the bits that they would without them.

const HALF_SIGNS = 0x80008000u;

// The first key of the latest tile that held any.
var<workgroup> tainted_tile: u32;
// The keys that are in the range of every row.
var<private> common_range: vec2<u32>;

fn watch_for_non_finite() {
    common_range = vec2(group_max(range.x), group_min(range.y));
    if thread == 0u {
        tainted_tile = NOWHERE;
    }
}

// Adding 1 to an exponent that is all ones carries into the sign bit.
fn mark_non_finite(halves: vec4<u32>) -> vec4<u32> {
    return (halves & vec4(0x7c007c00u)) + 0x04000400u;
}

fn is_partly_hidden(base: u32) -> bool {
    return MASKED || base < common_range.x || base + TILE_KEYS > common_range.y;
}

fn report_non_finite(marks: vec4<u32>, base: u32) {
    if is_partly_hidden(base) && ((marks.x | marks.y | marks.z | marks.w) & HALF_SIGNS) != 0u {
        tainted_tile = base;
    }
}

fn needs_cleaning(base: u32) -> bool {
    return is_partly_hidden(base) && tainted_tile == base;
}

// For fragment `n` of the columns: the sum of the Inf and NaN that each row sees.
fn non_finite_terms(row: u32, base: u32, span: vec2<u32>, n: u32) -> Sums {
    let first = max(base, max(range.x, span.x));
    let end = min(base + TILE_KEYS, min(range.y, span.y));
    for (var quad = row_lane(); quad < SIDE / 4u; quad += ROW_LANES) {
        var terms = vec4(0.0);
        for (var cell = first; cell < end; cell++) {
            let at = (cell - base) * VALUE_PITCH + n * (SIDE / 8u) + quad / 2u;
            let octet = bitcast<vec4<u32>>(value_tile[at]);
            let words = select(octet.xy, octet.zw, quad % 2u == 1u);
            let halves = vec4(unpack_f16(words.x), unpack_f16(words.y));
            if bitcast<u32>(mask(row * CELLS + cell)) != MINUS_INFINITY_BITS {
                terms += select(halves, vec4(0.0), are_finite(halves));
            }
        }
        patches[patch_row() + quad] = terms;
    }
    return load_patch();
}

fn clear_non_finite() {
    workgroupBarrier();
    for (var at = thread; at < TILE_KEYS * VALUE_PITCH; at += THREADS) {
        let halves = bitcast<vec4<u32>>(value_tile[at]);
        let doomed = ((mark_non_finite(halves) & vec4(HALF_SIGNS)) >> vec4(15u)) * 0xffffu;
        value_tile[at] = bitcast<vec4<f32>>(halves & ~doomed);
    }
    workgroupBarrier();
}
