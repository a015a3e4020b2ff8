// Reads the parts of a product that was split along k as their sum, always in the same order.

@requires fn SELF_parts_quad(row: u32, column: u32) -> vec4<f32>;

@varying override SELF_SPLITS: u32;

fn SELF_4(index: u32) -> vec4<f32> {
    var sum = vec4(0.0);
    // Bursts keep the loads in flight together even where SPLITS is known only at run time.
    const BURST = 8u;
    for (var base = 0u; base < SELF_SPLITS; base += BURST) {
        @unroll for (var i = 0u; i < BURST; i++) {
            let part = SELF_parts_quad(min(base + i, SELF_SPLITS - 1u), index);
            sum = select(sum, sum + part, base + i < SELF_SPLITS);
        }
    }
    return sum;
}

fn SELF(index: u32) -> f32 {
    return SELF_4(index / 4u * 4u)[index % 4u];
}
