// RMS and layer norm. A row is measured by its mean, which is 0 for the former, and by the sum of
// its squared deviations from that.

@uses common/long_sum, rows/bursts, rows/row_sum, rows/rows;
@requires const BURST, TEAM: u32;
@requires fn team_sum(value: f32) -> f32;
@requires fn measures(index: u32) -> f32;

override EPS: f32;
override CENTERS: bool; // layer norm

fn len_of_part(number: u32) -> u32 {
    return min(PART_LEN, LEN - number * PART_LEN);
}

// The mean of the burst's distances from `origin`. Each is divided first, so the sum is finite.
fn burst_mean(column: u32, len: u32, origin: f32) -> f32 {
    @precise
    let share = 1.0 / float_of(max(len, 1u));
    var sums = vec4(0.0);
    @unroll for (var i = 0u; i < BURST; i++) {
        sums = fma(within_part(burst[i] - origin, column, i, 0.0), vec4(share), sums);
    }
    return origin + team_sum(sum4(sums));
}

// Deviations are taken from each burst's own mean, so that nothing is read twice. `between` gathers
// what the distances of those means add (Chan's update). A mean is found twice, the second time from
// the first: a constant row's must be exact, or its rounding error is what gets normalized.
fn measure(row: u32, first: u32) -> vec2<f32> {
    var mean = 0.0;
    var between = 0.0;
    var squares = LongSum();
    for (var offset = 0u; offset < PART_LEN; offset += BURST_LEN) {
        load_burst(row, first + offset);
        var center = 0.0;
        if CENTERS {
            let len = clamp(len_of_part(part), offset, offset + BURST_LEN) - offset;
            center = burst_mean(first + offset, len, burst_mean(first + offset, len, mean));
            let shift = center - mean;
            let pull = shift * select(float_of(len) / float_of(offset + len), 1.0, offset == 0u);
            between += select(shift * pull * float_of(offset), 0.0, offset == 0u);
            mean += pull;
        }
        @unroll for (var i = 0u; i < BURST; i++) {
            let deviation = within_part(burst[i] - center, first + offset, i, 0.0);
            squares = add_to_row_sum(squares, deviation * deviation);
        }
    }
    return vec2(mean, team_sum(sum4(squares.value)) + between);
}

fn mean_of_parts(row: u32, origin: f32) -> f32 {
    @precise
    var sum = 0.0;
    for (var other = thread % TEAM; other < PARTS; other += TEAM) {
        sum += (measures(2u * (row * PARTS + other)) - origin) * (float_of(len_of_part(other)) / float_of(LEN));
    }
    return origin + team_sum(sum);
}

fn merge(row: u32) -> vec2<f32> {
    var mean = 0.0;
    if CENTERS {
        mean = mean_of_parts(row, mean_of_parts(row, 0.0));
    }
    var squares = 0.0;
    for (var other = thread % TEAM; other < PARTS; other += TEAM) {
        let at = 2u * (row * PARTS + other);
        let shift = measures(at) - mean;
        squares += measures(at + 1u) + shift * shift * float_of(len_of_part(other));
    }
    return vec2(mean, team_sum(squares));
}

fn normalized(quad: vec4<f32>, measured: vec2<f32>) -> vec4<f32> {
    @precise
    return (quad - measured.x) * inverseSqrt(measured.y / float_of(LEN) + EPS);
}
