// RMS and layer norm.

override EPS: f32;
override CENTERS: bool; // layer norm

fn process(row: u32, first: u32) {
    var sums = vec4(0.0);
    for (var start = 0u; start < LEN; start += BURST_LEN) {
        load_burst(row, start + first);
        @unroll for (var i = 0u; i < BURST; i++) {
            sums += select(burst[i] * burst[i], burst[i], CENTERS);
        }
    }
    var mean = 0.0;
    if CENTERS {
        mean = team_sum(sum4(sums)) / f32(LEN);
        sums = vec4(0.0);
        for (var start = 0u; start < LEN; start += BURST_LEN) {
            reload_burst(row, start + first);
            @unroll for (var i = 0u; i < BURST; i++) {
                let deviation = within_row(burst[i] - mean, start + first, i, 0.0);
                sums += deviation * deviation;
            }
        }
    }
    let factor = inverseSqrt(team_sum(sum4(sums)) / f32(LEN) + EPS);

    for (var start = 0u; is_live && start < LEN; start += BURST_LEN) {
        reload_burst(row, start + first);
        @unroll for (var i = 0u; i < BURST; i++) {
            emit_quad(row, start + first + i * STRIDE, (burst[i] - mean) * factor);
        }
    }
}
