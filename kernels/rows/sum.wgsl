// The sum of the team's part of a row.

@uses common/long_sum, rows/row_sum, rows/rows;
@requires alias Number;
@requires fn SELF_quad(row: u32, column: u32) -> vec4<Number>;
@requires fn team_sum(value: Number) -> Number;

fn SELF_total(row: u32, first: u32) -> Number {
    var sums = LongSum();
    for (var offset = 0u; offset < PART_LEN; offset += STRIDE) {
        sums = add_to_row_sum(sums, SELF_quad(row, first + offset));
    }
    return team_sum(sums.value.x + sums.value.y + sums.value.z + sums.value.w);
}
