// A panel: SELF_ROWS rows of an operand, decoded into shared memory. `request` starts to load them
// and `commit` makes them the panel, so one panel can be in flight while another is in use.

@requires const SELF_ROWS, SELF_OCTETS, SELF_RUN: u32;
@requires alias SELF_Packed;
@requires fn SELF_start(row: u32) -> u32;
@requires fn SELF_row(position: u32) -> u32;
@requires fn SELF_fetch(start: u32, run: u32) -> SELF_Packed;
@requires fn SELF_octet(packed: SELF_Packed, run: u32, octet: u32) -> mat2x4<f32>;

const SELF_LOADS = (SELF_ROWS * SELF_OCTETS + THREADS - 1u) / THREADS;
// A row holds its octets' low quads, then the high ones, then one of padding. So neighbouring
// octets and neighbouring rows are both in different banks.
const SELF_PITCH = 2u * SELF_OCTETS + 1u;

var<workgroup> SELF_tile: array<vec4<f32>, SELF_ROWS * SELF_PITCH>;
var<private> SELF_in_flight: array<SELF_Packed, SELF_LOADS>;

// Positions past the end repeat the last one.
fn SELF_request(first: u32, end: u32) {
    @unroll for (var i = 0u; i < SELF_LOADS; i++) {
        let item = i * THREADS + thread;
        let start = SELF_start(SELF_row(min(first + item / SELF_OCTETS, end - 1u)));
        SELF_in_flight[i] = SELF_fetch(start, item % SELF_OCTETS * 8u / SELF_RUN);
    }
}

fn SELF_commit() {
    @unroll for (var i = 0u; i < SELF_LOADS; i++) {
        let place = (i * THREADS + thread) / SELF_OCTETS;
        let column = (i * THREADS + thread) % SELF_OCTETS * 8u;
        let octet = SELF_octet(SELF_in_flight[i], column / SELF_RUN, column % SELF_RUN / 8u);
        if place < SELF_ROWS {
            SELF_tile[place * SELF_PITCH + column / 8u] = octet[0];
            SELF_tile[place * SELF_PITCH + column / 8u + SELF_OCTETS] = octet[1];
        }
    }
}

fn SELF_panel(place: u32, octet: u32) -> mat2x4<f32> {
    let at = place * SELF_PITCH + octet;
    return mat2x4(SELF_tile[at], SELF_tile[at + SELF_OCTETS]);
}
