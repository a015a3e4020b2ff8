// Finishes a product that was split along k.

@requires fn first_4, second_4(index: u32) -> vec4<f32>;
@requires fn emit_quad(row: u32, column: u32, r0: vec4<f32>, r1: vec4<f32>);

// The parts hold rows of PART_LEN results, which belong after the first SKIPPED of each row.
@varying override PART_LEN: u32;
@varying override SKIPPED: u32;

fn run(group: u32) {
    let index = (group * THREADS + thread) * 4u;
    emit_quad(0u, index + (index / PART_LEN + 1u) * SKIPPED, first_4(index), second_4(index));
}
