// Adds up the parts of a product that was split along k, always in the same order.

@requires fn parts_quad, second_parts_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn emit_quad(row: u32, column: u32, r0: vec4<f32>, r1: vec4<f32>);

@varying override SPLITS: u32;
// The parts hold rows of PART_LEN results, which belong after the first SKIPPED of each row.
@varying override PART_LEN: u32;
@varying override SKIPPED: u32;

fn run(group: u32) {
    let index = (group * THREADS + thread) * 4u;
    var first = vec4(0.0);
    var second = vec4(0.0);
    // Bursts keep the loads in flight together even where SPLITS is known only at run time.
    const BURST = 8u;
    for (var base = 0u; base < SPLITS; base += BURST) {
        @unroll for (var i = 0u; i < BURST; i++) {
            let split = min(base + i, SPLITS - 1u);
            first = select(first, first + parts_quad(split, index), base + i < SPLITS);
            second = select(second, second + second_parts_quad(split, index), base + i < SPLITS);
        }
    }
    emit_quad(0u, index + (index / PART_LEN + 1u) * SKIPPED, first, second);
}
