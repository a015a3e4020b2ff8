// Reads rows of any length, element by element.

@requires alias SELF_Number;
@requires fn SELF(index: u32) -> SELF_Number;

@varying override SELF_ROW: u32;

fn SELF_quad(row: u32, column: u32) -> vec4<SELF_Number> {
    var quad = vec4<SELF_Number>();
    @unroll for (var k = 0u; k < 4u; k++) {
        quad[k] = SELF(row * SELF_ROW + min(column + k, SELF_ROW - 1u));
    }
    return select(vec4<SELF_Number>(), quad, column + vec4(0u, 1u, 2u, 3u) < vec4(SELF_ROW));
}
