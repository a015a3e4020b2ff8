// Combines a value across each run of SELF_SIZE threads, which spans several subgroups. The whole
// workgroup must call it, and every member of a team gets the same bits.

var<workgroup> SELF_parts: array<SELF_Value, THREADS / SUBGROUP>;

fn SELF(value: SELF_Value) -> SELF_Value {
    const PARTS = SELF_SIZE / SUBGROUP;
    let part = SELF_in_subgroup(value);
    if thread % SUBGROUP == 0u {
        SELF_parts[subgroup] = part;
    }
    workgroupBarrier();
    let first = subgroup / PARTS * PARTS;
    var total = SELF_parts[first];
    for (var i = 1u; i < PARTS; i++) {
        total = SELF_combine(total, SELF_parts[first + i]);
    }
    workgroupBarrier();
    return total;
}
