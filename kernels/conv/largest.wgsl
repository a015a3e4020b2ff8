// The largest finite magnitude in each of PARTS interleaved parts of x.

override COUNT: u32;
override PARTS: u32;

fn run(group: u32) {
    const BURST = 4u;
    var largest = vec4(0.0);
    const STEP = BURST * THREADS * 4u;
    for (var first = group * STEP; first < COUNT; first += PARTS * STEP) {
        @unroll for (var i = 0u; i < BURST; i++) {
            let sizes = abs(x_quad(0u, first + (i * THREADS + thread) * 4u));
            let is_finite = bitcast<vec4<u32>>(sizes) < vec4(INFINITY_BITS);
            largest = max(largest, select(vec4(0.0), sizes, is_finite));
        }
    }
    let of_part = team_max(max4(largest));
    if thread == 0u {
        largest_store(group, of_part);
    }
}
