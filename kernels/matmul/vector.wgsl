// Matrix times a few vectors, where the time goes into reading the weights once.
//
// A team of LANES threads shares ROWS rows; each lane takes every LANES-th run of them. The
// activations are staged in shared memory, PANEL_RUNS runs at a time, by `stage_octet`, which also
// rounds them if the products are integer ones. Each lane keeps AHEAD steps of loads in flight,
// and issues the first before staging. So all work that needs no weights hides behind their latency.
// A core answers loads in order, so with PINS_LOADS the activations are requested before the weights.
//
// An RMS norm of x costs no pass of its own: its gain is applied while staging, and its factor,
// one number per token, at the very end. With SLOTS > 1 a token's experts are laid end to end,
// each scaled by `mix`, which makes their weighted sum one long dot product.
//
// No load or shuffle here stands under a condition that varies. A driver waits for a conditional
// load where the branches meet, and takes a slow path for a shuffle that might diverge.

@uses matmul/product;
@requires const LANES, ROWS, MATRICES, PANEL_RUNS, TOKENS, AHEAD: u32;
@requires const PINS_LOADS: bool;
@requires alias Tail;
@requires fn find_ids(batch: u32);
@requires fn ids(index: u32) -> i32;
@requires fn x_quad, gain_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn mix(index: u32) -> f32;
@requires fn stage_octet(token: u32, octet: u32, values: mat2x4<f32>, stores: bool);
@requires fn prepare_tail(index: u32) -> Tail;
@requires fn accumulate(buffer: u32, run: u32, staged_run: u32, is_real: bool);
@requires fn subgroup_sum, lanes_sum(value: f32) -> f32;
@requires fn finish_tail(tail: Tail, is_owner: bool, token: u32, row: u32);

override SLOTS: u32;
override HAS_IDS: bool;
override NORM: bool;
override EPS: f32;

const GROUP_ROWS = THREADS / LANES * ROWS;
const LANE_ROWS = ROWS * MATRICES;
const PANEL_STEPS = PANEL_RUNS / LANES;
const PANEL_OCTETS = PANEL_RUNS * RUN / 8u;
// The subgroups in a team. Each leaves a partial sum.
const PARTS = max(LANES / SUBGROUP, 1u);
// The octets that a thread stages of a panel, and the subgroups that have any.
const OWN_OCTETS = (PANEL_OCTETS + THREADS - 1u) / THREADS * TOKENS;
const STAGERS = min(THREADS, PANEL_OCTETS + SUBGROUP - 1u) / SUBGROUP;

// Eight elements of the slots laid end to end, and everything that multiplies them.
struct Octet {
    values: mat2x4<f32>,
    gains: mat2x4<f32>,
    mix: f32,
}

var<workgroup> partial_sums: array<array<f32, GROUP_ROWS * PARTS>, TOKENS * MATRICES>;
var<workgroup> partial_squares: array<array<f32, THREADS / SUBGROUP>, TOKENS>;

var<private> batch: u32;
var<private> first_token: u32;
var<private> last_token: u32;
var<private> first_row: u32;
var<private> in_flight: array<array<Packed, LANE_ROWS>, AHEAD>;
var<private> octets_in_flight: array<Octet, select(1u, OWN_OCTETS, PINS_LOADS)>;
var<private> sums: array<array<f32, TOKENS>, LANE_ROWS>;
var<private> squares: array<f32, TOKENS>;
// Each of the first threads finishes one result, for which it keeps these.
var<private> own_tail: Tail;
var<private> own_factor: f32;

fn all_runs() -> u32 {
    return SLOTS * row_runs();
}

fn slot_of(run: u32) -> u32 {
    return select(min(run / row_runs(), SLOTS - 1u), 0u, SLOTS == 1u);
}

// The run that this lane takes in a step. Past the end, where the staged activations are zero,
// the last run stands in.
fn own_run(step: u32) -> u32 {
    let run = step * LANES + thread % LANES;
    return select(min(run, all_runs() - 1u), run, panels() == 1u && all_runs() == PANEL_RUNS);
}

fn panels() -> u32 {
    return div_ceil(all_runs(), PANEL_RUNS);
}

fn request(buffer: u32, step: u32) {
    let run = own_run(step);
    let id = u32(ids(batch * SLOTS + slot_of(run)));
    @unroll for (var i = 0u; i < LANE_ROWS; i++) {
        let start = weights_start(i / ROWS, id, first_row + thread / LANES * ROWS + i % ROWS);
        in_flight[buffer][i] = fetch_weights(i / ROWS, start, run - slot_of(run) * row_runs());
    }
}

fn has_matrix(slot: u32) -> bool {
    return !HAS_IDS || u32(ids(batch * SLOTS + slot)) < MATRIX_COUNT;
}

// Whether a step's weights are real ones, and not stand-ins.
fn is_real(step: u32) -> bool {
    let is_inside = all_runs() % PANEL_RUNS == 0u || step * LANES + thread % LANES < all_runs();
    return is_inside && has_matrix(slot_of(own_run(step)));
}

// Where this thread's octet `i` lies in a panel. It is of token `i % TOKENS`.
fn own_octet(i: u32) -> u32 {
    return i / TOKENS * THREADS + thread;
}

fn slot_of_octet(panel: u32, i: u32) -> u32 {
    return slot_of((panel * PANEL_OCTETS + own_octet(i)) / (RUN / 8u));
}

fn load_octet(panel: u32, i: u32) -> Octet {
    let slot = slot_of_octet(panel, i);
    let pair = min(first_token + i % TOKENS, last_token) * SLOTS + slot;
    let row = pair / X_SHARE;
    let column = (panel * PANEL_OCTETS + own_octet(i)) * 8u - slot * row_runs() * RUN;
    let values = mat2x4(x_quad(row, column), x_quad(row, column + 4u));
    return Octet(values, mat2x4(gain_quad(row, column), gain_quad(row, column + 4u)), mix(pair));
}

fn loads_octets_first() -> bool {
    return PINS_LOADS && panels() == 1u;
}

fn stage(panel: u32) {
    @unroll for (var i = 0u; i < OWN_OCTETS; i++) {
        var octet = octets_in_flight[i * u32(PINS_LOADS)];
        if !loads_octets_first() {
            octet = load_octet(panel, i);
        }
        let is_inside = (i / TOKENS + 1u) * THREADS <= PANEL_OCTETS || own_octet(i) < PANEL_OCTETS;
        var scaled: mat2x4<f32>;
        @unroll for (var half = 0u; half < 2u; half++) {
            let values = octet.values[half];
            squares[i % TOKENS] += select(0.0, dot(values, values), is_inside);
            scaled[half] = select(vec4(0.0), values * octet.gains[half] * octet.mix, has_matrix(slot_of_octet(panel, i)));
        }
        stage_octet(i % TOKENS, own_octet(i), scaled, is_inside);
    }
}

fn share_squares() {
    @unroll for (var token = 0u; token < TOKENS * u32(NORM); token++) {
        let sum = subgroup_sum(squares[token]);
        if thread % SUBGROUP == 0u {
            partial_squares[token][subgroup] = sum;
        }
    }
}

fn prepare_result(token: u32, row: u32) {
    own_tail = prepare_tail(min(first_token + token, last_token) * OUTPUTS + min(first_row + row, OUTPUTS - 1u));
    var sum = 0.0;
    @unroll for (var part = 0u; part < STAGERS * u32(NORM); part++) {
        sum += partial_squares[token][part];
    }
    own_factor = inverseSqrt(sum / float_of(DEPTH) + EPS);
}

fn norm_factor(token: u32) -> f32 {
    return select(1.0, own_factor, NORM);
}

// The finished product for one of the workgroup's rows, short of the norm's factor.
fn product(which: u32, token: u32, row: u32) -> f32 {
    var sum = 0.0;
    @unroll for (var part = 0u; part < PARTS; part++) {
        sum += partial_sums[min(which, MATRICES - 1u) * TOKENS + token][part * GROUP_ROWS + row];
    }
    return sum;
}

fn run(group: u32) {
    let row_blocks = div_ceil(OUTPUTS, GROUP_ROWS);
    let token_blocks = div_ceil(BATCH_TOKENS, TOKENS);
    first_row = group % row_blocks * GROUP_ROWS;
    batch = group / row_blocks / token_blocks;
    first_token = batch * BATCH_TOKENS + group / row_blocks % token_blocks * TOKENS;
    last_token = (batch + 1u) * BATCH_TOKENS - 1u;

    @unroll for (var i = 0u; i < OWN_OCTETS * u32(loads_octets_first()); i++) {
        octets_in_flight[i] = load_octet(0u, i);
    }
    find_ids(batch);
    @unroll for (var step = 0u; step < AHEAD; step++) {
        request(step, step);
    }
    if PINS_LOADS {
        subgroupBarrier();
    }

    let own_token = min(thread / GROUP_ROWS, TOKENS - 1u);
    let own_row = thread % GROUP_ROWS;
    for (var panel = 0u; panel < select(rolled(panels()), 1u, panels() == 1u); panel++) {
        let is_last = panel + 1u == panels();
        stage(panel);
        if is_last {
            share_squares();
        }
        workgroupBarrier();
        if is_last {
            prepare_result(own_token, own_row);
        }
        @unroll for (var step = 0u; step < PANEL_STEPS; step++) {
            let run = own_run(panel * PANEL_STEPS + step);
            let in_row = run - slot_of(run) * row_runs();
            accumulate(step % AHEAD, in_row, step * LANES + thread % LANES, is_real(panel * PANEL_STEPS + step));
            if step + AHEAD < PANEL_STEPS || panels() > 1u {
                request(step % AHEAD, panel * PANEL_STEPS + step + AHEAD);
            }
        }
        if panels() > 1u {
            workgroupBarrier();
        }
    }

    @unroll for (var i = 0u; i < LANE_ROWS * TOKENS; i++) {
        let row = i / TOKENS;
        let sum = lanes_sum(sums[row][i % TOKENS]);
        if thread % min(LANES, SUBGROUP) == 0u {
            let at = thread % LANES / SUBGROUP * GROUP_ROWS + thread / LANES * ROWS + row % ROWS;
            partial_sums[row / ROWS * TOKENS + i % TOKENS][at] = sum;
        }
    }
    workgroupBarrier();
    let is_owner = thread < GROUP_ROWS * TOKENS && first_token + own_token <= last_token && first_row + own_row < OUTPUTS;
    finish_tail(own_tail, is_owner, own_token, own_row);
}
