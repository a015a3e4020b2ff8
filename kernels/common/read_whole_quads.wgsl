// Reads rows whose length is a multiple of 4.

@varying override SELF_ROW: u32;

fn SELF_quad(row: u32, column: u32) -> SELF_Quad {
    // No branch: the load can then be issued early, together with others.
    let quad = SELF_4(row * SELF_ROW + min(column, SELF_ROW - 4u));
    return select(SELF_Quad(), quad, column < SELF_ROW);
}
