// The memory of a `panel_shared.wgsl`, in f32.

@requires const SELF_ROWS, SELF_OCTETS, SELF_RUN: u32;
@requires alias SELF_Packed;
@requires fn SELF_octet(packed: SELF_Packed, run: u32, octet: u32) -> mat2x4<f32>;

// A row holds its octets' low quads, then the high ones, then one of padding. So neighbouring
// octets and neighbouring rows are both in different banks.
const SELF_PITCH = 2u * SELF_OCTETS + 1u;

var<workgroup> SELF_tile: array<vec4<f32>, SELF_ROWS * SELF_PITCH>;

fn SELF_keep(place: u32, column: u32, packed: SELF_Packed) {
    let octet = SELF_octet(packed, column / SELF_RUN, column % SELF_RUN / 8u);
    if place < SELF_ROWS {
        SELF_tile[place * SELF_PITCH + column / 8u] = octet[0];
        SELF_tile[place * SELF_PITCH + column / 8u + SELF_OCTETS] = octet[1];
    }
}

fn SELF_panel(place: u32, octet: u32) -> mat2x4<f32> {
    let at = place * SELF_PITCH + octet;
    return mat2x4(SELF_tile[at], SELF_tile[at + SELF_OCTETS]);
}
