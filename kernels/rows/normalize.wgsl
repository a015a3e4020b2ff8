// Rescales each row by two numbers that describe all of it, as `norm.wgsl` or `softmax.wgsl` says:
//
// - `measure` finds them for the team's part, and leaves its last burst loaded;
// - `merge` finds them for a row in parts, from those that `measure_parts.wgsl` stored;
// - `normalized` applies them.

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
