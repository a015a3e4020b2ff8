// The largest finite magnitude in each image, which PARTS workgroups share. Each image gets its own
// scale from it, so that no sample changes another's result.

@requires const LARGEST_BINDING: u32;
@requires fn x_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn team_max(value: f32) -> f32;

@varying override LEN: u32; // of an image
@varying override PARTS: u32;

// Zero at first. Magnitudes have the order of their bits.
@group(0) @binding(LARGEST_BINDING) var<storage, read_write> largest: array<atomic<u32>>;

fn run(group: u32) {
    const BURST = 4u;
    const STEP = BURST * THREADS * 4u;
    let image = group / PARTS;
    var own = vec4(0.0);
    for (var first = group % PARTS * STEP; first < LEN; first += PARTS * STEP) {
        @unroll for (var i = 0u; i < BURST; i++) {
            let sizes = abs(x_quad(image, first + (i * THREADS + thread) * 4u));
            own = max(own, select(vec4(0.0), sizes, are_finite(sizes)));
        }
    }
    let of_part = team_max(max4(own));
    if thread == 0u {
        atomicMax(&largest[image], bitcast<u32>(of_part));
    }
}
