// Matrix times a few vectors, where the time goes into reading the weights once.
//
// A team of LANES threads shares ROWS rows; each lane takes every LANES-th run of them. The
// activations are staged in shared memory, PANEL_RUNS runs at a time, by `stage_octet`, which also
// rounds them if the products are integer ones. Each lane keeps AHEAD steps of loads in flight,
// and issues the first before staging, so the prologue hides behind their latency.
//
// An RMS norm of x costs no pass of its own: its gain is applied while staging, and its factor,
// one number per token, at the very end. With SLOTS > 1 a token's experts are laid end to end,
// each scaled by `mix`, which makes their weighted sum one long dot product.
//
// No load or shuffle here stands under a condition that varies. A driver waits for a conditional
// load where the branches meet, and takes a slow path for a shuffle that might diverge.

@uses matmul/product;
@requires const LANES, ROWS, MATRICES, PANEL_RUNS, TOKENS, AHEAD: u32;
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

var<workgroup> partial_sums: array<array<f32, GROUP_ROWS * PARTS>, TOKENS * MATRICES>;
var<workgroup> partial_squares: array<array<f32, THREADS / SUBGROUP>, TOKENS>;

var<private> batch: u32;
var<private> first_token: u32;
var<private> last_token: u32;
var<private> first_row: u32;
var<private> in_flight: array<array<Packed, LANE_ROWS>, AHEAD>;
var<private> sums: array<array<f32, TOKENS>, LANE_ROWS>;
var<private> squares: array<f32, TOKENS>;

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

// Eight elements of the slots laid end to end, with everything that multiplies them.
fn activations(token: u32, octet: u32, counts: bool) -> mat2x4<f32> {
    let slot = slot_of(octet / (RUN / 8u));
    let pair = min(first_token + token, last_token) * SLOTS + slot;
    var result: mat2x4<f32>;
    @unroll for (var half = 0u; half < 2u; half++) {
        let column = octet * 8u + half * 4u - slot * row_runs() * RUN;
        let values = x_quad(pair / X_SHARE, column);
        squares[token] += select(0.0, dot(values, values), counts);
        let scaled = values * gain_quad(pair / X_SHARE, column) * mix(pair);
        result[half] = select(vec4(0.0), scaled, has_matrix(slot));
    }
    return result;
}

fn stage(panel: u32) {
    const ROUNDS = (PANEL_OCTETS + THREADS - 1u) / THREADS;
    @unroll for (var i = 0u; i < ROUNDS * TOKENS; i++) {
        let octet = i / TOKENS * THREADS + thread;
        let is_inside = (i / TOKENS + 1u) * THREADS <= PANEL_OCTETS || octet < PANEL_OCTETS;
        let values = activations(i % TOKENS, panel * PANEL_OCTETS + octet, is_inside);
        stage_octet(i % TOKENS, octet, values, is_inside);
    }
}

fn norm_factor(token: u32) -> f32 {
    if !NORM {
        return 1.0;
    }
    var sum = 0.0;
    @unroll for (var part = 0u; part < min(THREADS, PANEL_OCTETS + SUBGROUP - 1u) / SUBGROUP; part++) {
        sum += partial_squares[token][part];
    }
    return inverseSqrt(sum / float_of(DEPTH) + EPS);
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

    find_ids(batch);
    @unroll for (var step = 0u; step < AHEAD; step++) {
        request(step, step);
    }

    // At the end each of the first threads finishes one result. It loads what that needs now.
    let own_token = min(thread / GROUP_ROWS, TOKENS - 1u);
    let own_row = thread % GROUP_ROWS;
    let token = first_token + own_token;
    let is_owner = thread < GROUP_ROWS * TOKENS && token <= last_token && first_row + own_row < OUTPUTS;
    let tail = prepare_tail(min(token, last_token) * OUTPUTS + min(first_row + own_row, OUTPUTS - 1u));

    for (var panel = 0u; panel < select(rolled(panels()), 1u, panels() == 1u); panel++) {
        stage(panel);
        workgroupBarrier();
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

    @unroll for (var t = 0u; t < TOKENS * u32(NORM); t++) {
        let sum = subgroup_sum(squares[t]);
        if thread % SUBGROUP == 0u {
            partial_squares[t][subgroup] = sum;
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
    finish_tail(tail, is_owner, own_token, own_row);
}
