// The sum of the team's part of a row.

fn SELF_total(row: u32, first: u32) -> Number {
    var sums = SELF_Quad();
    for (var offset = 0u; offset < PART_LEN; offset += STRIDE) {
        sums += SELF_quad(row, first + offset);
    }
    return team_sum(sums.x + sums.y + sums.z + sums.w);
}
