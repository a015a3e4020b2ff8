// Copies the table entries that the ids name. Each thread has QUADS_EACH loads in flight.

@requires const QUADS_EACH: u32;
@requires alias Number;
@requires fn ids(index: u32) -> i32;
@requires fn x_quad(row: u32, column: u32) -> vec4<Number>;
@requires fn emit_quad(row: u32, column: u32, r0: vec4<Number>);

@varying override IDS: u32; // in all batches
@varying override BATCH_IDS: u32; // in one batch
@varying override ENTRIES: u32; // in one batch of the table
@varying override LEN: u32; // elements in an entry

// The row and the column of one of the thread's quads.
fn place(group: u32, i: u32) -> vec2<u32> {
    let quad = (group * QUADS_EACH + i) * THREADS + thread;
    return vec2(quad / div_ceil(LEN, 4u), quad % div_ceil(LEN, 4u) * 4u);
}

fn run(group: u32) {
    var values: array<vec4<Number>, QUADS_EACH>;
    @unroll for (var i = 0u; i < QUADS_EACH; i++) {
        let row = min(place(group, i).x, IDS - 1u);
        let id = u32(ids(row));
        let quad = x_quad(row / BATCH_IDS * ENTRIES + min(id, ENTRIES - 1u), place(group, i).y);
        values[i] = select(vec4<Number>(), quad, id < ENTRIES);
    }
    @unroll for (var i = 0u; i < QUADS_EACH; i++) {
        if place(group, i).x < IDS {
            emit_quad(place(group, i).x, place(group, i).y, values[i]);
        }
    }
}
