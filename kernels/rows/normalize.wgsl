// Rescales each row by two numbers that describe all of it, as `norm.wgsl` or `softmax.wgsl` says:
//
// - `measure` finds them for the team's part, and leaves its last burst loaded;
// - `merge` finds them for a row in parts, from those that `measure_parts.wgsl` stored;
// - `normalized` applies them.

fn process(row: u32, first: u32) {
    var measured: vec2<f32>;
    if PARTS == 1u {
        measured = measure(row, first);
    } else {
        load_burst(row, first);
        measured = merge(row);
    }
    for (var offset = 0u; is_live && offset < PART_LEN; offset += BURST_LEN) {
        reload_burst(row, first + offset);
        @unroll for (var i = 0u; i < BURST; i++) {
            if offset + i * STRIDE < PART_LEN {
                emit_quad(row, first + offset + i * STRIDE, normalized(burst[i], measured));
            }
        }
    }
}
