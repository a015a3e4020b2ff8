// The Walsh-Hadamard transform of a row that is one burst. For each bit of a column's number, the
// two elements that differ only in that bit become their sum and their difference. The lowest two
// bits are within a quad, the next ones number the team's threads, and the highest a burst's quads.

@uses rows/bursts, rows/rows;
@requires const BURST, TEAM: u32;
@requires fn emit_quad(row: u32, column: u32, r0: vec4<f32>);

override SCALE: f32;

var<workgroup> exchange: array<vec4<f32>, BURST * THREADS>;

// A row of one or two elements is padded with zeros, which leave its results as they are.
fn within_quad(quad: vec4<f32>) -> vec4<f32> {
    let pairs = quad.xxzz + quad.yyww * vec4(1.0, -1.0, 1.0, -1.0);
    return pairs.xyxy + pairs.zwzw * vec4(1.0, 1.0, -1.0, -1.0);
}

fn across_threads(distance: u32) {
    @unroll for (var i = 0u; i < BURST; i++) {
        exchange[i * THREADS + thread] = burst[i];
    }
    workgroupBarrier();
    let own_sign = select(1.0, -1.0, (thread & distance) != 0u);
    @unroll for (var i = 0u; i < BURST; i++) {
        burst[i] = exchange[i * THREADS + (thread ^ distance)] + own_sign * burst[i];
    }
    workgroupBarrier();
}

fn across_quads(distance: u32) {
    @unroll for (var i = 0u; i < BURST; i++) {
        if (i & distance) == 0u {
            let other = burst[i | distance];
            burst[i | distance] = burst[i] - other;
            burst[i] += other;
        }
    }
}

fn process(row: u32, first: u32) {
    load_burst(row, first);
    @unroll for (var i = 0u; i < BURST; i++) {
        burst[i] = within_quad(burst[i] * SCALE);
    }
    for (var distance = 1u; distance < TEAM; distance *= 2u) {
        across_threads(distance);
    }
    @unroll for (var bit = 0u; bit < countTrailingZeros(BURST); bit++) {
        across_quads(1u << bit);
    }
    @unroll for (var i = 0u; i < BURST; i++) {
        if is_live {
            emit_quad(row, first + i * STRIDE, burst[i]);
        }
    }
}
