// The tiled product on cooperative matrices: f16 factors, f32 sums. `stage_halves.wgsl` has
// already scaled the activations into f16's range, and padded their rows with zeros.
//
// The subgroups form a grid of ROW_GROUPS × TOKEN_GROUPS over the tile. With two BUFFERS, one
// subgroup can decode the next step while another still multiplies.

@uses common/matrices, matmul/product, matmul/tile;
@requires const TILE_DEPTH, TILE_TOKENS, ROW_GROUPS, TILE_ROWS, SIDE, MATRICES, BUFFERS: u32;
@requires const SHARED_ROWS, PATCH_SIZE: u32;
@requires const PREFETCHES: bool;
@requires alias Sums, Right, LeftBits;
@requires var x_quads: array<vec4<u32>>;
@requires fn commit_weights(step: u32, buffer: u32);
@requires fn octet_at(column: u32) -> u32;
@requires fn weight_fragment(step: u32, buffer: u32, r: u32, k: u32) -> Right;
@requires fn find_row_factors();
@requires fn redo_in_f32(first_step: u32, end_step: u32);
@requires fn lane_results(first: Sums, second: Sums) -> LaneResults;
@requires fn has_token(place: u32) -> bool;
@requires fn token_at(place: u32) -> u32;
@requires fn x_factors(row: u32) -> f32;
@requires fn inverse_row_factors(row: u32) -> vec4<f32>;
@requires fn emit_quad, emit_inner_quad(row: u32, column: u32, r0: vec4<f32>, r1: vec4<f32>);

@varying override X_PITCH: u32; // octets in a staged row

const STEP_OCTETS = TILE_DEPTH / 8u;
// One octet of padding puts neighbouring rows in different banks.
const PITCH = STEP_OCTETS + 1u;
const BUFFER_SIZE = (SHARED_ROWS + TILE_TOKENS) * PITCH;
const X_LOADS = (TILE_TOKENS * STEP_OCTETS + THREADS - 1u) / THREADS;
const TOKEN_GROUPS = THREADS / SUBGROUP / ROW_GROUPS;
// A subgroup's fragments along each axis. Those along the rows alternate between the matrices.
const ROW_FRAGMENTS = TILE_ROWS / ROW_GROUPS / SIDE;
const TOKEN_FRAGMENTS = TILE_TOKENS / TOKEN_GROUPS / SIDE;
// A patch is the results of one fragment of tokens and one of each matrix's rows.
const PATCHES = TOKEN_FRAGMENTS * ROW_FRAGMENTS / MATRICES;
const PATCH_QUADS = SIDE * SIDE / 4u;
const LANE_QUADS = (PATCH_QUADS + SUBGROUP - 1u) / SUBGROUP;

// A lane's quads of a patch, each for the first matrix and for the second.
alias LaneResults = array<mat2x4<f32>, LANE_QUADS>;

var<workgroup> tiles: array<vec4<f32>, max(BUFFERS * BUFFER_SIZE, THREADS / SUBGROUP * PATCH_SIZE)>;

var<private> sums: array<Sums, TOKEN_FRAGMENTS * ROW_FRAGMENTS>;
var<private> x_starts: array<u32, X_LOADS>;
var<private> x_in_flight: array<vec4<u32>, X_LOADS>;

fn loads_x(i: u32) -> bool {
    return (i + 1u) * THREADS <= TILE_TOKENS * STEP_OCTETS || loaded_place(i) < TILE_TOKENS;
}

fn loaded_place(i: u32) -> u32 {
    return i * (THREADS / STEP_OCTETS) + thread / STEP_OCTETS;
}

fn request(step: u32) {
    request_weights(step);
    @unroll for (var i = 0u; i < X_LOADS; i++) {
        x_in_flight[i] = x_quads[x_starts[i] + step * STEP_OCTETS];
    }
}

fn commit_x(buffer: u32) {
    @unroll for (var i = 0u; i < X_LOADS; i++) {
        if loads_x(i) {
            let at = buffer + (SHARED_ROWS + loaded_place(i)) * PITCH + thread % STEP_OCTETS;
            tiles[at] = bitcast<vec4<f32>>(x_in_flight[i]);
        }
    }
}

// Where this subgroup's fragment `r` starts among the tile's weight rows.
fn fragment_row(r: u32) -> u32 {
    return r % MATRICES * OUT_ROWS + fragment_output(r);
}

// The same among the rows of its matrix.
fn fragment_output(r: u32) -> u32 {
    return subgroup % ROW_GROUPS * (OUT_ROWS / ROW_GROUPS) + r / MATRICES * SIDE;
}

fn fragment_place(t: u32) -> u32 {
    return (subgroup / ROW_GROUPS * TOKEN_FRAGMENTS + t) * SIDE;
}

// Drivers do not unroll a loop over more than 128 elements of k.
fn multiply_step(step: u32, buffer: u32) {
    multiply_pass(step, buffer, 0u);
    if TILE_DEPTH > 128u {
        multiply_pass(step, buffer, 128u / SIDE);
    }
}

fn multiply_pass(step: u32, buffer: u32, first: u32) {
    @unroll for (var slice = 0u; slice < min(TILE_DEPTH, 128u) / SIDE; slice++) {
        let k = first + slice;
        let column = buffer + k * (SIDE / 8u);
        var weights: array<Right, ROW_FRAGMENTS>;
        @unroll for (var r = 0u; r < ROW_FRAGMENTS; r++) {
            weights[r] = weight_fragment(step, buffer, r, k);
        }
        @unroll for (var t = 0u; t < TOKEN_FRAGMENTS; t++) {
            let corner = column + (SHARED_ROWS + fragment_place(t)) * PITCH;
            let tokens = left_from_bits(coopLoadT<LeftBits>(&tiles[corner], PITCH));
            @unroll for (var r = 0u; r < ROW_FRAGMENTS; r++) {
                let i = t * ROW_FRAGMENTS + r;
                sums[i] = coopMultiplyAdd(tokens, weights[r], sums[i]);
            }
        }
    }
}

// A short step must have its loads early.
fn walk_short_steps(first_step: u32, end_step: u32) {
    for (var step = first_step; step < end_step; step++) {
        let buffer = step % BUFFERS * BUFFER_SIZE;
        if !PREFETCHES {
            request(step);
        }
        commit_weights(step, buffer);
        commit_x(buffer);
        workgroupBarrier();
        if PREFETCHES {
            request(min(step + 1u, end_step - 1u));
        }
        if SHARED_ROWS > 0u || opaque_true() {
            multiply_step(step, buffer);
        }
        if BUFFERS == 1u {
            workgroupBarrier();
        }
    }
}

// A long step needs the registers of its loads, so the driver places them. It uses them up before it
// ends, since whatever passes from one step to the next is copied.
fn walk_long_steps(first_step: u32, end_step: u32) {
    commit_weights(first_step, 0u);
    commit_x(0u);
    for (var step = first_step; step < end_step; step++) {
        let next = min(step + 1u, end_step - 1u);
        request(next);
        workgroupBarrier();
        multiply_step(step, 0u);
        commit_weights(next, 0u);
        workgroupBarrier();
        commit_x(0u);
    }
}

fn multiply_tile(first_step: u32, end_step: u32) {
    @unroll for (var i = 0u; i < X_LOADS; i++) {
        let row = x_row_at(select(0u, loaded_place(i), loads_x(i)));
        x_starts[i] = row * X_PITCH + octet_at(thread % STEP_OCTETS);
    }

    if PREFETCHES {
        request(first_step);
    }
    find_row_factors();
    if PREFETCHES && SHARED_ROWS == 0u && TILE_TOKENS > 64u {
        walk_long_steps(first_step, end_step);
    } else {
        walk_short_steps(first_step, end_step);
    }

    workgroupBarrier();
    var probe = vec4(0.0);
    @unroll for (var i = 0u; i < PATCHES; i++) {
        let results = lane_results(sums[i * MATRICES], sums[i * MATRICES + MATRICES - 1u]);
        // A weight that overflows spoils the sum of every token, so one token's sums will show it.
        if i < ROW_FRAGMENTS / MATRICES {
            probe += results[0][0] + results[0][1];
        }
        @unroll for (var j = 0u; j < LANE_QUADS; j++) {
            let quad = result_quad(i, j);
            let factor = x_factors(quad.x_row);
            let first = results[j][0] * (factor * inverse_row_factors(quad.row));
            let second = results[j][1] * (factor * inverse_row_factors(TILE_ROWS - OUT_ROWS + quad.row));
            if quad.exists {
                emit_results(quad, first, second);
            }
        }
    }
    if !is_finite(sum4(probe)) {
        redo_in_f32(first_step, end_step);
    }
}

// Four results of one token.
struct ResultQuad {
    exists: bool,
    token: u32,
    x_row: u32,
    row: u32, // among the tile's
}

// Where a lane's quad `j` lies in a patch: its token's line, and its place in that.
fn in_patch(j: u32) -> vec2<u32> {
    let quad = j * SUBGROUP + thread % SUBGROUP;
    return vec2(quad / (SIDE / 4u) % SIDE, quad % (SIDE / 4u));
}

// This lane's quad `j` of the subgroup's patch number `i`.
fn result_quad(i: u32, j: u32) -> ResultQuad {
    let place = fragment_place(i * MATRICES / ROW_FRAGMENTS) + in_patch(j).x;
    let has_quad = PATCH_QUADS % SUBGROUP == 0u || j * SUBGROUP + thread % SUBGROUP < PATCH_QUADS;
    let row = fragment_row(i * MATRICES % ROW_FRAGMENTS) + in_patch(j).y * 4u;
    return ResultQuad(has_quad && has_token(place), token_at(place), x_row_at(place), row);
}

// Whole tiles have no condition, so that the epilogue's loads can be in flight together.
fn emit_results(quad: ResultQuad, first: vec4<f32>, second: vec4<f32>) {
    let row = split * ALL_TOKENS + quad.token;
    let column = first_row - FIRST_ROW + quad.row;
    if OUTPUTS % OUT_ROWS == 0u {
        emit_inner_quad(row, column, first, second);
    } else {
        emit_quad(row, column, first, second);
    }
}
