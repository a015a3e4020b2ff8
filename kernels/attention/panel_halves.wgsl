// The memory of a `panel_shared.wgsl` whose operand is F16, and stays so: half as much, and exact.

@requires const SELF_ROWS, SELF_OCTETS, SELF_RUN: u32;
@requires alias SELF_Packed;
@requires fn SELF_halves(packed: SELF_Packed, run: u32, octet: u32) -> vec4<u32>;

// One octet of padding puts neighbouring rows in different banks.
const SELF_PITCH = SELF_OCTETS + 1u;

var<workgroup> SELF_tile: array<vec4<u32>, SELF_ROWS * SELF_PITCH>;

fn SELF_keep(place: u32, column: u32, packed: SELF_Packed) {
    if place < SELF_ROWS {
        SELF_tile[place * SELF_PITCH + column / 8u] = SELF_halves(packed, column / SELF_RUN, 0u);
    }
}

fn SELF_panel(place: u32, octet: u32) -> mat2x4<f32> {
    let words = SELF_tile[place * SELF_PITCH + octet];
    return mat2x4(vec4(unpack_f16(words.x), unpack_f16(words.y)), vec4(unpack_f16(words.z), unpack_f16(words.w)));
}
