fn process(row: u32, first: u32) {
    var sums = vec4(0.0);
    for (var column = first; column < LEN; column += STRIDE) {
        sums += x_quad(row, column);
    }
    let total = team_sum(sum4(sums));
    if is_live && first == 0u {
        emit(row, total);
    }
}
