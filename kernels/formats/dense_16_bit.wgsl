// Reads an F16 or BF16 matrix whose runs of 8 elements are aligned: one load for each.

@requires override SELF_LEN: u32;
@requires var SELF_quads: array<vec4<u32>>;
@requires fn SELF_at(index: u32) -> u32;
@requires fn SELF_unpack(word: u32) -> vec2<f32>;

const SELF_RUN = 8u;
alias SELF_Packed = vec4<u32>;

fn SELF_start(row: u32) -> u32 {
    return SELF_at(row * SELF_LEN) / 8u;
}

fn SELF_fetch(start: u32, run: u32) -> SELF_Packed {
    return SELF_quads[start + run];
}

fn SELF_octet(packed: SELF_Packed, run: u32, octet: u32) -> mat2x4<f32> {
    return mat2x4(
        vec4(SELF_unpack(packed.x), SELF_unpack(packed.y)),
        vec4(SELF_unpack(packed.z), SELF_unpack(packed.w)),
    );
}

// Only called for F16.
fn SELF_halves(packed: SELF_Packed, run: u32, octet: u32) -> vec4<u32> {
    return packed;
}
