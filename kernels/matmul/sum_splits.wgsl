// Adds up the parts of a product that was split along k, always in the same order.

override SPLITS: u32;

fn run(group: u32) {
    let index = (group * THREADS + thread) * 4u;
    var first = vec4(0.0);
    var second = vec4(0.0);
    @unroll for (var split = 0u; split < SPLITS; split++) {
        first += parts_quad(split, index);
        second += second_parts_quad(split, index);
    }
    emit_quad(0u, index, first, second);
}
