// The maximum starts finite, so a row that is all -inf has weights of 0 rather than NaN.

fn process(row: u32, first: u32) {
    var largest = -FLOAT_MAX;
    for (var column = first; column < LEN; column += STRIDE) {
        largest = max(largest, max4(padded(x_quad(row, column), column, -FLOAT_MAX)));
    }
    largest = team_max(largest);

    var sums = vec4(0.0);
    for (var column = first; column < LEN; column += STRIDE) {
        sums += padded(exp(x_quad(row, column) - largest), column, 0.0);
    }
    let total = team_sum(sum4(sums));
    let factor = select(1.0 / total, 0.0, magnitude_bits(total) == 0u);

    for (var column = first; is_live && column < LEN; column += STRIDE) {
        emit_quad(row, column, exp(x_quad(row, column) - largest) * factor);
    }
}
