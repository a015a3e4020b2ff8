// The tiled product on cooperative matrices: f16 factors, f32 sums. `stage_halves.wgsl` has
// already scaled the activations into f16's range, and padded their rows with zeros.
//
// The subgroups form a grid of ROW_GROUPS × TOKEN_GROUPS over the tile. With two BUFFERS, one
// subgroup can decode the next step while another still multiplies.

@uses common/matrices, matmul/tile;
@requires const TILE_DEPTH, TILE_TOKENS, ROW_GROUPS, TILE_ROWS, SIDE, MATRICES, BUFFERS: u32;
@requires const SHARED_ROWS: u32;
@requires alias Sums, Right, LeftBits;
@requires var x_quads: array<vec4<u32>>;
@requires fn commit_weights(step: u32, buffer: u32);
@requires fn octet_at(column: u32) -> u32;
@requires fn weight_fragment(step: u32, buffer: u32, r: u32, k: u32) -> Right;
@requires fn find_row_factors();
@requires fn redo_in_f32(first_step: u32, end_step: u32);
@requires fn token_at(place: u32) -> u32;
@requires fn x_factors(row: u32) -> f32;
@requires fn inverse_row_factors(row: u32) -> vec4<f32>;
@requires fn emit_quad(row: u32, column: u32, r0: vec4<f32>, r1: vec4<f32>);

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
// On the way out, each subgroup passes its sums through a patch of the same memory.
const PATCH_PITCH = SIDE / 4u + 1u;
const PATCH_SIZE = MATRICES * SIDE * PATCH_PITCH;
const PATCHES = TOKEN_FRAGMENTS * ROW_FRAGMENTS / MATRICES;
const PATCH_QUADS = SIDE * SIDE / 4u;
const LANE_QUADS = (PATCH_QUADS + SUBGROUP - 1u) / SUBGROUP;

var<workgroup> tiles: array<vec4<f32>, max(BUFFERS * BUFFER_SIZE, THREADS / SUBGROUP * PATCH_SIZE)>;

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

fn commit(step: u32, buffer: u32) {
    commit_weights(step, buffer);
    @unroll for (var i = 0u; i < X_LOADS; i++) {
        if loads_x(i) {
            let at = buffer + (SHARED_ROWS + loaded_place(i)) * PITCH + thread % STEP_OCTETS;
            tiles[at] = bitcast<vec4<f32>>(x_in_flight[i]);
        }
    }
}

// Where this subgroup's fragment `r` starts among the tile's weight rows.
fn fragment_row(r: u32) -> u32 {
    let row = subgroup % ROW_GROUPS * (OUT_ROWS / ROW_GROUPS) + r / MATRICES * SIDE;
    return r % MATRICES * OUT_ROWS + row;
}

fn fragment_place(t: u32) -> u32 {
    return (subgroup / ROW_GROUPS * TOKEN_FRAGMENTS + t) * SIDE;
}

fn multiply_tile(first_step: u32, end_step: u32) {
    @unroll for (var i = 0u; i < X_LOADS; i++) {
        let row = x_row_at(min(loaded_place(i), TILE_TOKENS - 1u));
        x_starts[i] = row * X_PITCH + octet_at(thread % STEP_OCTETS);
    }
    var sums: array<Sums, TOKEN_FRAGMENTS * ROW_FRAGMENTS>;

    request(first_step);
    find_row_factors();
    for (var step = first_step; step < end_step; step++) {
        let buffer = step % BUFFERS * BUFFER_SIZE;
        commit(step, buffer);
        workgroupBarrier();
        request(min(step + 1u, end_step - 1u));
        @unroll for (var k = 0u; k < TILE_DEPTH / SIDE; k++) {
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
        if BUFFERS == 1u {
            workgroupBarrier();
        }
    }

    workgroupBarrier();
    let pitch = PATCH_PITCH;
    var probe = vec4(0.0);
    @unroll for (var i = 0u; i < PATCHES; i++) {
        @unroll for (var which = 0u; which < MATRICES; which++) {
            let corner = &tiles[subgroup * PATCH_SIZE + which * SIDE * PATCH_PITCH];
            let fragment = sums[i * MATRICES + which];
            coopStoreT(fragment, corner, pitch);
        }
        subgroupBarrier();
        // A weight that overflows spoils the sum of every token, so one token's sums will show it.
        if i < ROW_FRAGMENTS / MATRICES {
            let at = result_quad(i, 0u).in_patch;
            probe += tiles[at] + tiles[at + PATCH_SIZE - SIDE * PATCH_PITCH];
        }
        @unroll for (var j = 0u; j < LANE_QUADS; j++) {
            emit_from_patch(result_quad(i, j));
        }
        subgroupBarrier();
    }
    if !is_finite(sum4(probe)) {
        redo_in_f32(first_step, end_step);
    }
}

// Four results of one token.
struct ResultQuad {
    token: u32, // NOWHERE if the lane has no such quad
    x_row: u32,
    row: u32, // among the tile's
    in_patch: u32,
}

// This lane's quad `j` of the subgroup's patch number `i`.
fn result_quad(i: u32, j: u32) -> ResultQuad {
    let quad = j * SUBGROUP + thread % SUBGROUP;
    let line = quad / (SIDE / 4u) % SIDE;
    let column = quad % (SIDE / 4u);
    let place = fragment_place(i * MATRICES / ROW_FRAGMENTS) + line;
    return ResultQuad(
        select(NOWHERE, token_at(place), quad < PATCH_QUADS),
        x_row_at(place),
        fragment_row(i * MATRICES % ROW_FRAGMENTS) + column * 4u,
        subgroup * PATCH_SIZE + line * PATCH_PITCH + column,
    );
}

fn emit_from_patch(quad: ResultQuad) {
    let factor = x_factors(quad.x_row);
    let first_factors = factor * inverse_row_factors(quad.row);
    let second_factors = factor * inverse_row_factors(TILE_ROWS - OUT_ROWS + quad.row);
    if quad.token != NOWHERE {
        let first = tiles[quad.in_patch];
        let second = tiles[quad.in_patch + PATCH_SIZE - SIDE * PATCH_PITCH];
        emit_results(quad, first * first_factors, second * second_factors);
    }
}

fn emit_results(quad: ResultQuad, first: vec4<f32>, second: vec4<f32>) {
    emit_quad(split * ALL_TOKENS + quad.token, first_row + quad.row, first, second);
}
