// An input of a user's kernel, as one row. Past its end there are zeros.

fn SELF_checked(index: u32) -> SELF_Number {
    return select(SELF_Number(), SELF(min(index, SELF_ROW - 1u)), index < SELF_ROW);
}

fn SELF_checked_4(index: u32) -> SELF_Quad {
    return SELF_quad(0u, index & ~3u);
}
