// A panel that is too large for shared memory: its rows are read where they lie.

@requires const SELF_RUN: u32;
@requires alias SELF_Packed;
@requires fn SELF_row, SELF_start(position: u32) -> u32;
@requires fn SELF_fetch(start: u32, run: u32) -> SELF_Packed;
@requires fn SELF_octet(packed: SELF_Packed, run: u32, octet: u32) -> mat2x4<f32>;

var<private> SELF_requested: vec2<u32>;
var<private> SELF_span: vec2<u32>;

fn SELF_request(first: u32, end: u32) {
    SELF_requested = vec2(first, end);
}

fn SELF_commit() {
    SELF_span = SELF_requested;
}

fn SELF_panel(place: u32, octet: u32) -> mat2x4<f32> {
    let start = SELF_start(SELF_row(min(SELF_span.x + place, SELF_span.y - 1u)));
    let run = octet * 8u / SELF_RUN;
    return SELF_octet(SELF_fetch(start, run), run, octet * 8u % SELF_RUN / 8u);
}
