// A thread's sum along its part. Most are too short to need compensation.

@uses common/long_sum, rows/rows;
@requires alias Number;

fn add_to_row_sum(sum: LongSum, terms: vec4<Number>) -> LongSum {
    if PART_LEN <= 64u * STRIDE {
        return LongSum(sum.value + terms, sum.lost);
    }
    return plus(sum, terms);
}
