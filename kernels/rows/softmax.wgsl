// Softmax. A row is measured by its largest value, and by the sum of its exponentials less that.
// The maximum starts finite, so a row that is all -inf has weights of 0 rather than NaN.

@uses common/long_sum, rows/bursts, rows/row_sum, rows/rows;
@requires const BURST, TEAM: u32;
@requires fn team_max, team_sum(value: f32) -> f32;
@requires fn measures(index: u32) -> f32;

fn measure(row: u32, first: u32) -> vec2<f32> {
    var largest = -FLOAT_MAX;
    var sums = LongSum();
    for (var offset = 0u; offset < PART_LEN; offset += BURST_LEN) {
        load_burst(row, first + offset);
        let earlier = largest;
        @unroll for (var i = 0u; i < BURST; i++) {
            largest = max(largest, max4(within_part(burst[i], first + offset, i, -FLOAT_MAX)));
        }
        largest = team_max(largest);
        if offset > 0u {
            let decay = exp(earlier - largest);
            sums = LongSum(sums.value * decay, sums.lost * decay);
        }
        @unroll for (var i = 0u; i < BURST; i++) {
            sums = add_to_row_sum(sums, within_part(exp(burst[i] - largest), first + offset, i, 0.0));
        }
    }
    return vec2(largest, team_sum(sum4(sums.value)));
}

fn merge(row: u32) -> vec2<f32> {
    var largest = -FLOAT_MAX;
    for (var other = thread % TEAM; other < PARTS; other += TEAM) {
        largest = max(largest, measures(2u * (row * PARTS + other)));
    }
    largest = team_max(largest);
    var total = 0.0;
    for (var other = thread % TEAM; other < PARTS; other += TEAM) {
        let at = 2u * (row * PARTS + other);
        total += exp(measures(at) - largest) * measures(at + 1u);
    }
    return vec2(largest, team_sum(total));
}

fn normalized(quad: vec4<f32>, measured: vec2<f32>) -> vec4<f32> {
    return exp(quad - measured.x) * softmax_factor(measured.y);
}
