// Reads a float matrix of any type and layout in runs of 8 elements, with zeros past a row's end.
// A run starts within its row.

@requires override SELF_ROW: u32;
@requires fn SELF_4(index: u32) -> vec4<f32>;
@requires fn SELF_quad(row: u32, column: u32) -> vec4<f32>;

const SELF_RUN = 8u;
alias SELF_Packed = mat2x4<f32>;

fn SELF_start(row: u32) -> u32 {
    return row;
}

fn SELF_fetch(row: u32, run: u32) -> SELF_Packed {
    if SELF_ROW % 8u == 0u {
        let index = row * SELF_ROW + run * 8u;
        return mat2x4(SELF_4(index), SELF_4(index + 4u));
    }
    return mat2x4(SELF_quad(row, run * 8u), SELF_quad(row, run * 8u + 4u));
}

fn SELF_octet(packed: SELF_Packed, run: u32, octet: u32) -> mat2x4<f32> {
    return packed;
}

fn SELF_halves(packed: SELF_Packed, run: u32, octet: u32) -> vec4<u32> {
    return pack_octet(packed);
}
