// The first of two dispatches on a few long rows: it stores two numbers for each part.

@uses rows/rows;
@requires const TEAM: u32;
@requires fn measure(row: u32, first: u32) -> vec2<f32>;
@requires fn emit(index: u32, r0: f32);

fn process(row: u32, first: u32) {
    let measured = measure(row, first);
    if is_live && thread % TEAM == 0u {
        emit(2u * (row * PARTS + part), measured.x);
        emit(2u * (row * PARTS + part) + 1u, measured.y);
    }
}
