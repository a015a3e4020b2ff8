// Combines a value across each run of SELF_SIZE lanes, fewer than a subgroup has.

fn SELF_in_subgroup(value: SELF_Value) -> SELF_Value {
    var total = value;
    @unroll for (var bit = 0u; bit < countTrailingZeros(SELF_SIZE); bit++) {
        total = SELF_combine(total, subgroupShuffleXor(total, 1u << bit));
    }
    return total;
}
