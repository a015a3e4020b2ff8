// Rescales each row by two numbers that describe all of it, as `norm.wgsl` or `softmax.wgsl` says:
//
// - `measure` finds them for the team's part, and leaves its last burst loaded;
// - `merge` finds them for a row in parts, from those that `measure_parts.wgsl` stored;
// - `normalized` applies them.

@uses rows/bursts, rows/rows;
@requires const BURST: u32;
@requires fn measure(row: u32, first: u32) -> vec2<f32>;
@requires fn merge(row: u32) -> vec2<f32>;
@requires fn emit_quad(row: u32, column: u32, r0: vec4<f32>);
@requires fn normalized(quad: vec4<f32>, measured: vec2<f32>) -> vec4<f32>;

fn process(row: u32, first: u32) {
    let last_offset = (PART_LEN - 1u) / BURST_LEN * BURST_LEN;
    var measured: vec2<f32>;
    if PARTS == 1u {
        measured = measure(row, first);
    } else {
        load_burst(row, first + last_offset);
        measured = merge(row);
    }
    // Walking back starts with the burst in registers, and goes on to those that a cache still has.
    for (var walked = 0u; is_live && walked < PART_LEN; walked += BURST_LEN) {
        let offset = last_offset - walked;
        if walked > 0u {
            load_burst(row, first + offset);
        }
        @unroll for (var i = 0u; i < BURST; i++) {
            if offset + i * STRIDE < PART_LEN {
                emit_quad(row, first + offset + i * STRIDE, normalized(burst[i], measured));
            }
        }
    }
}
