// Matrix times a few vectors, where the time goes into reading the weights once.
//
// A team of LANES threads shares ROWS rows; each lane takes every LANES-th run of them. The
// activations are staged in shared memory, PANEL_RUNS runs at a time, by `stage_quad`, which also
// rounds them if the products are integer ones. Each lane keeps AHEAD steps of loads in flight,
// and issues the first before staging, so the prologue hides behind their latency.
//
// An RMS norm of x costs no pass of its own: its gain is applied while staging, and its factor,
// one number per token, at the very end. With SLOTS > 1 a token's experts are laid end to end,
// each scaled by `mix`, which makes their weighted sum one long dot product.

override SLOTS: u32;
override NORM: bool;
override EPS: f32;

const GROUP_ROWS = THREADS / LANES * ROWS;
const LANE_ROWS = ROWS * MATRICES;
const PANEL_STEPS = PANEL_RUNS / LANES;
const PANEL_QUADS = PANEL_RUNS * RUN / 4u;
// The subgroups in a team. Each leaves a partial sum.
const PARTS = max(LANES / SUBGROUP, 1u);

var<workgroup> partial_sums: array<array<f32, GROUP_ROWS * PARTS>, TOKENS * MATRICES>;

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

fn has_run(step: u32) -> bool {
    return step < all_runs() / LANES || step * LANES + thread % LANES < all_runs();
}

fn request(buffer: u32, step: u32) {
    if has_run(step) {
        let run = step * LANES + thread % LANES;
        let id = u32(ids(batch * SLOTS + slot_of(run)));
        @unroll for (var i = 0u; i < LANE_ROWS; i++) {
            let start = weights_start(i / ROWS, id, first_row + thread / LANES * ROWS + i % ROWS);
            in_flight[buffer][i] = fetch_weights(i / ROWS, start, run - slot_of(run) * row_runs());
        }
    }
}

fn consume(buffer: u32, step: u32) {
    if has_run(step) {
        let run = step * LANES + thread % LANES;
        accumulate(buffer, run - slot_of(run) * row_runs(), step % PANEL_STEPS * LANES + thread % LANES);
    }
}

// Quad `quad` of the slots laid end to end, with everything that multiplies it.
fn activations(token: u32, quad: u32) -> vec4<f32> {
    let slot = slot_of(quad / (RUN / 4u));
    let column = quad * 4u - slot * row_runs() * RUN;
    let pair = min(first_token + token, last_token) * SLOTS + slot;
    let values = x_quad(pair / X_SHARE, column);
    squares[token] += dot(values, values);
    let scaled = values * gain_quad(pair / X_SHARE, column) * mix(pair);
    return select(vec4(0.0), scaled, u32(ids(batch * SLOTS + slot)) < MATRIX_COUNT);
}

fn stage(panel: u32) {
    // Several loads are issued before the first is used.
    const ROUNDS = (PANEL_QUADS + THREADS - 1u) / THREADS;
    const BURST = min(ROUNDS, max(STAGE_BURST / TOKENS, 1u));
    for (var base = 0u; base < ROUNDS; base += BURST) {
        var quads: array<vec4<f32>, BURST * TOKENS>;
        @unroll for (var i = 0u; i < BURST * TOKENS; i++) {
            let quad = (base + i / TOKENS) * THREADS + thread;
            quads[i] = vec4(0.0);
            if quad < PANEL_QUADS {
                quads[i] = activations(i % TOKENS, panel * PANEL_QUADS + quad);
            }
        }
        @unroll for (var i = 0u; i < BURST * TOKENS; i++) {
            let quad = (base + i / TOKENS) * THREADS + thread;
            if quad < PANEL_QUADS {
                stage_quad(i % TOKENS, quad, quads[i]);
            }
        }
    }
}

// The finished product for one of the workgroup's rows, short of the norm's factor.
fn product(which: u32, token: u32, row: u32) -> f32 {
    var sum = 0.0;
    for (var part = 0u; part < PARTS; part++) {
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

    @unroll for (var step = 0u; step < AHEAD; step++) {
        request(step, step);
    }

    // At the end each of the first threads finishes one result. It loads what that needs now.
    let own_token = min(thread / GROUP_ROWS, TOKENS - 1u);
    let own_row = thread % GROUP_ROWS;
    let token = first_token + own_token;
    let is_owner = thread < GROUP_ROWS * TOKENS && token <= last_token && first_row + own_row < OUTPUTS;
    var tail: Tail;
    if is_owner {
        tail = prepare_tail(token * OUTPUTS + first_row + own_row);
    }

    let steps = div_ceil(all_runs(), LANES);
    let panels = div_ceil(steps, PANEL_STEPS);
    var factor = 1.0;
    for (var panel = 0u; panel < panels; panel++) {
        stage(panel);
        if NORM && panel == panels - 1u {
            @unroll for (var t = 0u; t < TOKENS; t++) {
                let mean_square = group_sum(squares[t]) / f32(DEPTH);
                factor = select(factor, inverseSqrt(mean_square + EPS), t == own_token);
            }
        }
        workgroupBarrier();
        for (var base = panel * PANEL_STEPS; base < min((panel + 1u) * PANEL_STEPS, steps); base += AHEAD) {
            @unroll for (var buffer = 0u; buffer < AHEAD; buffer++) {
                consume(buffer, base + buffer);
                if steps > AHEAD {
                    request(buffer, base + buffer + AHEAD);
                }
            }
        }
        if panels > 1u {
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
    finish_tail(tail, is_owner, own_token, own_row, factor);
}
