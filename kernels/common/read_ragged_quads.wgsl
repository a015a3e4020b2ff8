// Reads rows of any length, element by element.

@varying override SELF_ROW: u32;

fn SELF_quad(row: u32, column: u32) -> SELF_Quad {
    var quad = SELF_Quad();
    @unroll for (var k = 0u; k < 4u; k++) {
        quad[k] = SELF(row * SELF_ROW + min(column + k, SELF_ROW - 1u));
    }
    return select(SELF_Quad(), quad, column + vec4(0u, 1u, 2u, 3u) < vec4(SELF_ROW));
}
