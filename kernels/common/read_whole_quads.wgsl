// Reads rows whose length is a multiple of 4.

@requires alias SELF_Number;
@requires fn SELF_4(index: u32) -> vec4<SELF_Number>;

@varying override SELF_ROW: u32;

fn SELF_quad(row: u32, column: u32) -> vec4<SELF_Number> {
    // No branch: the load can then be issued early, together with others.
    let quad = SELF_4(row * SELF_ROW + min(column, SELF_ROW - 4u));
    return select(vec4<SELF_Number>(), quad, column < SELF_ROW);
}
