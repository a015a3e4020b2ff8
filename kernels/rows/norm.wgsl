// RMS and layer norm. A row is measured by its mean, which is 0 for the former, and by the sum of
// its squared deviations from that.

override EPS: f32;
override CENTERS: bool; // layer norm

fn len_of_part(number: u32) -> f32 {
    return f32(min(PART_LEN, LEN - number * PART_LEN));
}

fn measure(row: u32, first: u32) -> vec2<f32> {
    var sums = vec4(0.0);
    for (var offset = 0u; offset < PART_LEN; offset += BURST_LEN) {
        load_burst(row, first + offset);
        @unroll for (var i = 0u; i < BURST; i++) {
            let quad = within_part(burst[i], first + offset, i, 0.0);
            sums += select(quad * quad, quad, CENTERS);
        }
    }
    var mean = 0.0;
    if CENTERS {
        mean = team_sum(sum4(sums)) / len_of_part(part);
        sums = vec4(0.0);
        for (var offset = 0u; offset < PART_LEN; offset += BURST_LEN) {
            reload_burst(row, first + offset);
            @unroll for (var i = 0u; i < BURST; i++) {
                let deviation = within_part(burst[i] - mean, first + offset, i, 0.0);
                sums += deviation * deviation;
            }
        }
    }
    return vec2(mean, team_sum(sum4(sums)));
}

fn merge(row: u32) -> vec2<f32> {
    var sum = 0.0;
    for (var other = thread % TEAM; other < PARTS; other += TEAM) {
        sum += measures(2u * (row * PARTS + other)) * len_of_part(other);
    }
    let mean = team_sum(sum) / f32(LEN);
    var squares = 0.0;
    for (var other = thread % TEAM; other < PARTS; other += TEAM) {
        let at = 2u * (row * PARTS + other);
        let shift = measures(at) - mean;
        squares += measures(at + 1u) + shift * shift * len_of_part(other);
    }
    return vec2(mean, team_sum(squares));
}

fn normalized(quad: vec4<f32>, measured: vec2<f32>) -> vec4<f32> {
    return (quad - measured.x) * inverseSqrt(measured.y / f32(LEN) + EPS);
}
