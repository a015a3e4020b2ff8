// An input of a user's kernel, as one row. Past its end there are zeros.

@requires override SELF_ROW: u32;
@requires alias SELF_Number;
@requires fn SELF(index: u32) -> SELF_Number;
@requires fn SELF_quad(row: u32, column: u32) -> vec4<SELF_Number>;

fn SELF_checked(index: u32) -> SELF_Number {
    return select(SELF_Number(), SELF(min(index, SELF_ROW - 1u)), index < SELF_ROW);
}

fn SELF_checked_4(index: u32) -> vec4<SELF_Number> {
    return SELF_quad(0u, index & ~3u);
}
