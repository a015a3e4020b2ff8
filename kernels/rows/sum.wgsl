fn process(row: u32, first: u32) {
    var sums = x_Quad();
    for (var column = first; column < part_end(); column += STRIDE) {
        sums += x_quad(row, column);
    }
    let total = team_sum(sums.x + sums.y + sums.z + sums.w);
    if is_live && thread % TEAM == 0u {
        emit(row * PARTS + part, total);
    }
}
