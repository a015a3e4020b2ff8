// Reduces each part of a row to one value, as `sum.wgsl` or `max.wgsl` says.

fn process(row: u32, first: u32) {
    let total = x_total(row, first);
    if is_live && thread % TEAM == 0u {
        emit(row * PARTS + part, total);
    }
}
