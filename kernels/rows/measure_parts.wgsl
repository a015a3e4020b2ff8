// The first of two dispatches on a few long rows: it stores two numbers for each part.

fn process(row: u32, first: u32) {
    let measured = measure(row, first);
    if is_live && thread % TEAM == 0u {
        emit(2u * (row * PARTS + part), measured.x);
        emit(2u * (row * PARTS + part) + 1u, measured.y);
    }
}
