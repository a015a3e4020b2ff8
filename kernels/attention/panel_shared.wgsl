// A panel: SELF_ROWS rows of an operand, in shared memory. `request` starts to load them
// and `commit` makes them the panel, so one panel can be in flight while another is in use.

@requires const SELF_ROWS, SELF_OCTETS, SELF_RUN: u32;
@requires alias SELF_Packed;
@requires fn SELF_start(row: u32) -> u32;
@requires fn SELF_row(position: u32) -> u32;
@requires fn SELF_fetch(start: u32, run: u32) -> SELF_Packed;
@requires fn SELF_keep(place: u32, column: u32, packed: SELF_Packed);

const SELF_LOADS = (SELF_ROWS * SELF_OCTETS + THREADS - 1u) / THREADS;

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
        let item = i * THREADS + thread;
        SELF_keep(item / SELF_OCTETS, item % SELF_OCTETS * 8u, SELF_in_flight[i]);
    }
}
