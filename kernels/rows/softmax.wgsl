// The maximum starts finite, so a row that is all -inf has weights of 0 rather than NaN.

fn process(row: u32, first: u32) {
    var largest = -FLOAT_MAX;
    for (var start = 0u; start < LEN; start += BURST_LEN) {
        load_burst(row, start + first);
        @unroll for (var i = 0u; i < BURST; i++) {
            largest = max(largest, max4(within_row(burst[i], start + first, i, -FLOAT_MAX)));
        }
    }
    largest = team_max(largest);

    var sums = vec4(0.0);
    for (var start = 0u; start < LEN; start += BURST_LEN) {
        reload_burst(row, start + first);
        @unroll for (var i = 0u; i < BURST; i++) {
            sums += within_row(exp(burst[i] - largest), start + first, i, 0.0);
        }
    }
    let total = team_sum(sum4(sums));
    let factor = select(1.0 / total, 0.0, magnitude_bits(total) == 0u);

    for (var start = 0u; is_live && start < LEN; start += BURST_LEN) {
        reload_burst(row, start + first);
        @unroll for (var i = 0u; i < BURST; i++) {
            emit_quad(row, start + first + i * STRIDE, exp(burst[i] - largest) * factor);
        }
    }
}
