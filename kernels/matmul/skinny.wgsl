// A quantized matrix times a handful of tokens. As in `vector.wgsl`, the time goes into
// reading the weights once, and the norm before and the rope after need no dispatch of their own.
// But the products run on cooperative matrices, whose cost hardly grows with the tokens.
//
// The subgroups form a grid of ROW_GROUPS × DEPTH_GROUPS. In each round, every depth group takes
// the next one or two STEPS of four chunks along k, while the next round's loads are in flight. Lane
// c of a row decodes chunk c straight into left factors, and gives factor number k the chunk's k-th
// four elements. With SPLITS > 1 a workgroup takes only a part of the rounds.

@uses common/known_layout, formats/chunk, matmul/chunk_halves, matmul/product;
@uses matmul/skinny_activations;
@requires const ROW_GROUPS, DEPTH_GROUPS, ROW_FRAGMENTS, TOKENS, MATRICES: u32;
@requires const STEPS, BUFFERS, SPLITS: u32;
@requires alias Sums, Tail;
@requires fn weight_decode(packed: Packed, chunk: u32) -> Chunk;
@requires fn merge_splits(tile: u32, split: u32) -> bool;
@requires fn prepare_tail(index: u32) -> Tail;
@requires fn finish_tail(tail: Tail, is_owner: bool, token: u32, row: u32);

override NORM: bool;
override EPS: f32;
// Whether a decoded weight may lie outside f16's range.
override SCALES_WEIGHTS: bool;

const STEP_CHUNKS = 4u;
const ROUND_CHUNKS = STEPS * STEP_CHUNKS;
// The tile's weight rows are GROUP_ROWS of the first matrix, then as many of the second.
const TILE_ROWS = ROW_GROUPS * ROW_FRAGMENTS * 16u;
const GROUP_ROWS = TILE_ROWS / MATRICES;
// They alternate between the matrices.
const LANE_ROWS = ROW_FRAGMENTS * 2u;

// A depth group's results have a line for each two tokens: the tile's rows, then the sums of x's
// squares for each step of a round. That padding also puts neighbouring lines in different banks.
const LINE_PITCH = TILE_ROWS + 4u;
const RESULTS_SIZE = TOKENS / 2u * LINE_PITCH;

// Holds the staged activations, and after the last round the results.
var<workgroup> pairs: array<vec2<f32>, DEPTH_GROUPS * max(BUFFERS * STEPS * STAGED_SIZE, RESULTS_SIZE)>;

// A lane's chunks of one step.
alias Weights = array<Packed, LANE_ROWS>;

var<private> first_token: u32;
var<private> last_token: u32;
var<private> first_row: u32;
var<private> first_round: u32;
var<private> weight_starts: array<u32, LANE_ROWS>;
var<private> weights_in_flight: array<Weights, STEPS>;
var<private> sums: array<vec4<f32>, LANE_ROWS>; // each for four of the 16 columns of tokens

fn row_group() -> u32 {
    return thread / 32u % ROW_GROUPS;
}

fn depth_group() -> u32 {
    return thread / 32u / ROW_GROUPS % DEPTH_GROUPS;
}

// Of one split.
fn rounds() -> u32 {
    return div_ceil(row_runs(), ROUND_CHUNKS * DEPTH_GROUPS * SPLITS);
}

fn has_whole_rounds() -> bool {
    return DEPTH % (32u * ROUND_CHUNKS * DEPTH_GROUPS * SPLITS) == 0u;
}

// The first of this depth group's. Loads are never skipped, so the round after the last repeats it.
fn first_chunk(round: u32) -> u32 {
    return ((first_round + min(round, rounds() - 1u)) * DEPTH_GROUPS + depth_group()) * ROUND_CHUNKS;
}

// Past the end of k, where the activations are zero, the last chunk stands in.
fn own_chunk(round: u32, step: u32) -> u32 {
    let chunk = first_chunk(round) | (step * STEP_CHUNKS) | lane_pair();
    return select(min(chunk, row_runs() - 1u), chunk, has_whole_rounds());
}

// Within its matrix.
fn own_row(i: u32) -> u32 {
    return (row_group() * (LANE_ROWS / MATRICES) + i / MATRICES) * 8u + lane_line();
}

fn request_weights(round: u32) {
    @unroll for (var i = 0u; i < LANE_ROWS * STEPS; i++) {
        let row = i / STEPS;
        let chunk = own_chunk(round, i % STEPS);
        weights_in_flight[i % STEPS][row] = fetch_weights(row % MATRICES, weight_starts[row], chunk);
    }
}

// The power of two that brings a row's weights in this step below 2^15.
fn weight_factor(packed: Packed, chunk: u32) -> f32 {
    if !SCALES_WEIGHTS {
        return 1.0;
    }
    let decoded = weight_decode(packed, chunk);
    var largest = max4(abs(vec4(decoded.scale, decoded.bias * (1.0 / 128.0))));
    largest = max(largest, subgroupShuffleXor(largest, 1u));
    return half_range_factor(max(largest, subgroupShuffleXor(largest, 2u))) * (1.0 / 256.0);
}

fn multiply_step(weights: Weights, chunk: u32, buffer: u32) {
    var factors: array<f32, LANE_ROWS>;
    @unroll for (var i = 0u; i < LANE_ROWS; i++) {
        factors[i] = weight_factor(weights[i], chunk);
    }
    var dots: array<Sums, ROW_FRAGMENTS>;
    @unroll for (var r = 0u; r < ROW_FRAGMENTS; r++) {
        dots[r] = Sums();
    }
    @unroll for (var k = 0u; k < 8u; k++) {
        let tokens = token_fragment(buffer, k);
        @unroll for (var r = 0u; r < ROW_FRAGMENTS; r++) {
            let upper = tile_halves(weights[2u * r], chunk, k / 2u, factors[2u * r]);
            let lower = tile_halves(weights[2u * r + 1u], chunk, k / 2u, factors[2u * r + 1u]);
            let left = left_of(select(vec4(upper.xy, lower.xy), vec4(upper.zw, lower.zw), k % 2u == 1u));
            dots[r] = coopMultiplyAdd(left, tokens, dots[r]);
        }
    }
    @unroll for (var i = 0u; i < LANE_ROWS; i++) {
        let both = rows_of(dots[i / 2u]);
        let factor = token_factors(buffer) * (1.0 / factors[i]);
        sums[i] = fma(select(both[0], both[1], i % 2u == 1u), factor, sums[i]);
    }
}

// Among the subgroups that share staged activations.
fn staging_barrier() {
    if ROW_GROUPS == 1u {
        subgroupBarrier();
    } else {
        workgroupBarrier();
    }
}

fn request(round: u32) {
    request_activations(first_chunk(round));
    request_weights(round);
}

fn multiply_round(round: u32) {
    let buffer = (depth_group() * BUFFERS + round % BUFFERS) * STEPS;
    let weights = weights_in_flight;
    stage(buffer);
    if rounds() > 1u {
        request(round + 1u);
    }
    staging_barrier();
    if opaque_true() {
        // Drivers do not unroll a loop as long as this would be.
        multiply_step(weights[0], own_chunk(round, 0u), buffer);
        if STEPS == 2u {
            multiply_step(weights[STEPS - 1u], own_chunk(round, 1u), buffer + 1u);
        }
    }
    if BUFFERS == 1u {
        staging_barrier();
    }
}

// Leaves the sum of all depth groups' results in the place of the first one's.
fn merge_depth_groups() {
    workgroupBarrier();
    let start = depth_group() * RESULTS_SIZE;
    @unroll for (var i = 0u; i < LANE_ROWS * 2u; i++) {
        let row = i / 2u;
        let line = i % 2u * 4u + lane_pair();
        if line < TOKENS / 2u {
            let at = start + line * LINE_PITCH + row % MATRICES * GROUP_ROWS + own_row(row);
            pairs[at] = select(sums[row].xy, sums[row].zw, i % 2u == 1u);
        }
    }
    if NORM {
        store_squares(start + TILE_ROWS, LINE_PITCH);
    }
    workgroupBarrier();
    if DEPTH_GROUPS > 1u {
        for (var at = thread; at < RESULTS_SIZE; at += THREADS) {
            var sum = pairs[at];
            @unroll for (var group = 1u; group < DEPTH_GROUPS; group++) {
                sum += pairs[group * RESULTS_SIZE + at];
            }
            pairs[at] = sum;
        }
        workgroupBarrier();
    }
}

fn result_at(token: u32, place: u32) -> f32 {
    return pairs[token / 2u * LINE_PITCH + place][token % 2u];
}

fn norm_factor(token: u32) -> f32 {
    let squares = result_at(token, TILE_ROWS) + select(0.0, result_at(token, TILE_ROWS + 1u), STEPS == 2u);
    return select(1.0, inverseSqrt(squares / float_of(DEPTH) + EPS), NORM);
}

// The finished product for one of the workgroup's rows, short of the norm's factor.
fn product(which: u32, token: u32, row: u32) -> f32 {
    return result_at(token, min(which, MATRICES - 1u) * GROUP_ROWS + row);
}

// Each thread finishes TAILS results, and loads what they need before the sums are merged.
const TAILS = (TOKENS * GROUP_ROWS + THREADS - 1u) / THREADS;

var<private> tails: array<Tail, TAILS>;

fn prepare_tails() {
    @unroll for (var i = 0u; i < TAILS; i++) {
        let result = i * THREADS + thread;
        let token = min(first_token + result / GROUP_ROWS, last_token);
        tails[i] = prepare_tail(token * OUTPUTS + min(first_row + result % GROUP_ROWS, OUTPUTS - 1u));
    }
}

fn finish_tails() {
    @unroll for (var i = 0u; i < TAILS; i++) {
        let token = (i * THREADS + thread) / GROUP_ROWS;
        let row = (i * THREADS + thread) % GROUP_ROWS;
        let is_owner = token < TOKENS && first_token + token <= last_token && first_row + row < OUTPUTS;
        finish_tail(tails[i], is_owner, min(token, TOKENS - 1u), row);
    }
}

fn run(group: u32) {
    let row_tiles = div_ceil(OUTPUTS, GROUP_ROWS);
    let split = group % SPLITS;
    let tile = group / SPLITS;
    let batch = tile / row_tiles;
    first_row = tile % row_tiles * GROUP_ROWS;
    first_token = batch * BATCH_TOKENS;
    last_token = first_token + BATCH_TOKENS - 1u;
    first_round = split * rounds();

    @unroll for (var i = 0u; i < LANE_ROWS; i++) {
        weight_starts[i] = tile_row_start(i % MATRICES, batch, first_row + own_row(i), GROUP_ROWS);
    }
    request(0u);
    for (var round = 0u; round < rounds(); round++) {
        multiply_round(round);
    }

    prepare_tails();
    merge_depth_groups();
    if merge_splits(tile, split) {
        finish_tails();
    }
}
