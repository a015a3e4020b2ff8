// Reads rows whose length is a multiple of 4.

override SELF_ROW: u32;

fn SELF_quad(row: u32, column: u32) -> SELF_Quad {
    var quad = SELF_Quad();
    if column < SELF_ROW {
        quad = SELF_4(row * SELF_ROW + column);
    }
    return quad;
}
