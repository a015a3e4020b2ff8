// Combines a value across each run of SELF_SIZE lanes, or across a subgroup if that has fewer.

@requires const SELF_SIZE: u32;
@requires alias SELF_Value;
@requires fn SELF_combine(a: SELF_Value, b: SELF_Value) -> SELF_Value;

fn SELF_in_subgroup(value: SELF_Value) -> SELF_Value {
    var total = value;
    @unroll for (var bit = 0u; bit < countTrailingZeros(min(SELF_SIZE, SUBGROUP)); bit++) {
        total = SELF_combine(total, subgroupShuffleXor(total, 1u << bit));
    }
    return total;
}
