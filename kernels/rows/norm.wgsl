// RMS and layer norm. The row is read once for each pass; all but the first hit the cache.

override EPS: f32;
override CENTERS: bool; // layer norm

fn process(row: u32, first: u32) {
    var mean = 0.0;
    if CENTERS {
        var sums = vec4(0.0);
        for (var column = first; column < LEN; column += STRIDE) {
            sums += x_quad(row, column);
        }
        mean = team_sum(sum4(sums)) / f32(LEN);
    }

    var squares = vec4(0.0);
    for (var column = first; column < LEN; column += STRIDE) {
        let deviation = padded(x_quad(row, column) - mean, column, 0.0);
        squares += deviation * deviation;
    }
    let factor = inverseSqrt(team_sum(sum4(squares)) / f32(LEN) + EPS);

    for (var column = first; is_live && column < LEN; column += STRIDE) {
        emit_quad(row, column, (x_quad(row, column) - mean) * factor);
    }
}
