// The sum of the team's part of a row.

fn SELF_total(row: u32, first: u32) -> Number {
    var sums = LongSum();
    for (var offset = 0u; offset < PART_LEN; offset += STRIDE) {
        sums = add_to_row_sum(sums, SELF_quad(row, first + offset));
    }
    return team_sum(sums.value.x + sums.value.y + sums.value.z + sums.value.w);
}
