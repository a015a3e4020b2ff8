// Combines a value across each run of SELF_SIZE threads, which spans several subgroups. The whole
// workgroup must call it, and every member of a team gets the same bits.

@requires const SELF_SIZE: u32;
@requires alias SELF_Value;
@requires fn SELF_in_subgroup(value: SELF_Value) -> SELF_Value;
@requires fn SELF_combine(a: SELF_Value, b: SELF_Value) -> SELF_Value;
@requires fn SELF_shuffle(value: SELF_Value, mask: u32) -> SELF_Value;

var<workgroup> SELF_parts: array<SELF_Value, THREADS / SUBGROUP>;

fn SELF(value: SELF_Value) -> SELF_Value {
    const PARTS = SELF_SIZE / SUBGROUP;
    let part = SELF_in_subgroup(value);
    if thread % SUBGROUP == 0u {
        SELF_parts[subgroup] = part;
    }
    workgroupBarrier();
    let first = subgroup / PARTS * PARTS;
    // Each of the first LANES lanes adds up its share of the parts, and those sums meet last.
    const LANES = min(PARTS, SUBGROUP);
    var total = SELF_parts[first + thread % LANES];
    for (var i = LANES; i < PARTS; i += LANES) {
        total = SELF_combine(total, SELF_parts[first + i + thread % LANES]);
    }
    @unroll for (var bit = 0u; bit < countTrailingZeros(LANES); bit++) {
        total = SELF_combine(total, SELF_shuffle(total, 1u << bit));
    }
    workgroupBarrier();
    return total;
}
