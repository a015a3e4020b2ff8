// Reduces each part of a row to one value, as `sum.wgsl` or `max.wgsl` says.

@uses rows/rows;
@requires const TEAM: u32;
@requires alias Number;
@requires fn x_total(row: u32, first: u32) -> Number;
@requires fn emit(index: u32, r0: Number);

fn process(row: u32, first: u32) {
    let total = x_total(row, first);
    if is_live && thread % TEAM == 0u {
        emit(row * PARTS + part, total);
    }
}
