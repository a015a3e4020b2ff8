// RMS and layer norm. A row is measured by its mean, which is 0 for the former, and by the sum of
// its squared deviations from that.

override EPS: f32;
override CENTERS: bool; // layer norm

fn len_of_part(number: u32) -> u32 {
    return min(PART_LEN, LEN - number * PART_LEN);
}

fn burst_sum(column: u32) -> f32 {
    var sums = vec4(0.0);
    @unroll for (var i = 0u; i < BURST; i++) {
        sums += within_part(burst[i], column, i, 0.0);
    }
    return team_sum(sum4(sums));
}

// Deviations are taken from each burst's own mean, so that nothing is read twice. `between` gathers
// what the distances of those means add (Chan's update).
fn measure(row: u32, first: u32) -> vec2<f32> {
    var mean = 0.0;
    var between = 0.0;
    var squares = vec4(0.0);
    for (var offset = 0u; offset < PART_LEN; offset += BURST_LEN) {
        load_burst(row, first + offset);
        var center = 0.0;
        if CENTERS {
            let len = clamp(len_of_part(part), offset, offset + BURST_LEN) - offset;
            center = burst_sum(first + offset) / f32(max(len, 1u));
            let shift = center - mean;
            let pull = shift * select(f32(len) / f32(offset + len), 1.0, offset == 0u);
            between += select(shift * pull * f32(offset), 0.0, offset == 0u);
            mean += pull;
        }
        @unroll for (var i = 0u; i < BURST; i++) {
            let deviation = within_part(burst[i] - center, first + offset, i, 0.0);
            squares += deviation * deviation;
        }
    }
    return vec2(mean, team_sum(sum4(squares)) + between);
}

fn merge(row: u32) -> vec2<f32> {
    var sum = 0.0;
    for (var other = thread % TEAM; other < PARTS; other += TEAM) {
        sum += measures(2u * (row * PARTS + other)) * f32(len_of_part(other));
    }
    let mean = team_sum(sum) / f32(LEN);
    var squares = 0.0;
    for (var other = thread % TEAM; other < PARTS; other += TEAM) {
        let at = 2u * (row * PARTS + other);
        let shift = measures(at) - mean;
        squares += measures(at + 1u) + shift * shift * f32(len_of_part(other));
    }
    return vec2(mean, team_sum(squares));
}

fn normalized(quad: vec4<f32>, measured: vec2<f32>) -> vec4<f32> {
    return (quad - measured.x) * inverseSqrt(measured.y / f32(LEN) + EPS);
}
