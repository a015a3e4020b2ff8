// Reads rows whose length is no multiple of 4, element by element.

override SELF_ROW: u32;

fn SELF_quad(row: u32, column: u32) -> SELF_Quad {
    var quad = SELF_Quad();
    @unroll for (var k = 0u; k < 4u; k++) {
        if column + k < SELF_ROW {
            quad[k] = SELF(row * SELF_ROW + column + k);
        }
    }
    return quad;
}
