// The frame of attention and its gradients in f32 register tiles, for any device.
//
// A workgroup has OWN rows of the result, and walks the other side of the score matrix WALKED rows
// at a time. Both sides are panels. A team of LANES threads has EACH of the own rows: a lane makes
// their weights for four walked rows, and then adds up all walked rows in its own columns.

@uses attention/problem;
@requires const LANES, EACH, SUMMED_OCTETS: u32;
@requires const SAVES_REGISTERS: bool;
@requires fn commit_walked();
@requires fn request_walked(first: u32, end: u32);
@requires fn summed(place: u32, octet: u32) -> mat2x4<f32>;
@requires fn emit_quad(row: u32, column: u32, r0: vec4<f32>);

const TEAMS = THREADS / LANES;
const OWN = TEAMS * EACH;
const WALKED = LANES * 4u;
const LANE_OCTETS = (SUMMED_OCTETS + LANES - 1u) / LANES;
// Where a row has fewer octets than a team has lanes, this many lanes have the same columns, and take
// turns at the walked rows.
const SHARERS = 1u << firstLeadingBit(max(LANES / SUMMED_OCTETS, 1u));
const COLUMN_LANES = LANES / SHARERS;
// One quad of padding puts neighbouring teams in different banks.
const WEIGHT_PITCH = LANES + 1u;

// A thread's part of the score matrix.
alias Block = array<vec4<f32>, EACH>;

var<workgroup> weight_tile: array<vec4<f32>, OWN * WEIGHT_PITCH>;
// The number of the latest block that had a weight of 0. Its first value is undefined, and harmless.
var<workgroup> block_with_zeros: u32;
var<private> blocks_done: u32;
var<private> sums: array<array<mat2x4<f32>, LANE_OCTETS>, EACH>;

fn own_place(r: u32) -> u32 {
    return r * TEAMS + thread / LANES;
}

fn walked_places() -> vec4<u32> {
    return thread % LANES + QUAD * LANES;
}

fn own_octet(i: u32) -> u32 {
    return i * LANES + thread % COLUMN_LANES;
}

// Makes the requested rows the walked panels.
fn show_requested() {
    workgroupBarrier();
    commit_walked();
    workgroupBarrier();
}

// The same, and requests those after `base`.
fn advance(base: u32, end: u32) {
    show_requested();
    request_walked(base + WALKED, end);
}

// A hidden row may hold Inf or NaN, which a weight of 0 would not silence. Testing each weight is
// slow, so that is done only in blocks that have such a weight.
fn add_weighted(weights: Block) {
    var are_zero = vec4(false);
    @unroll for (var r = 0u; r < EACH; r++) {
        weight_tile[own_place(r) * WEIGHT_PITCH + thread % LANES] = weights[r];
        are_zero |= weights[r] == vec4(0.0);
    }
    blocks_done++;
    if any(are_zero) {
        block_with_zeros = blocks_done;
    }
    workgroupBarrier();
    if MASKED || block_with_zeros == blocks_done {
        add_walked_rows(true);
    } else {
        add_walked_rows(false);
    }
}

fn add_walked_rows(skips_zeros: bool) {
    for (var turn = 0u; turn < rolled(COLUMN_LANES); turn++) {
        let lane = turn * SHARERS + thread % LANES / COLUMN_LANES;
        var theirs: Block;
        @unroll for (var r = 0u; r < EACH; r++) {
            theirs[r] = weight_tile[own_place(r) * WEIGHT_PITCH + lane];
        }
        if SAVES_REGISTERS {
            for (var j = 0u; j < rolled(4u); j++) {
                @unroll for (var i = 0u; i < LANE_OCTETS; i++) {
                    add_term(theirs, 0u, lane + j * LANES, i, skips_zeros);
                }
                @unroll for (var r = 0u; r < EACH; r++) {
                    theirs[r] = theirs[r].yzwx;
                }
            }
        } else {
            @unroll for (var i = 0u; i < 4u * LANE_OCTETS; i++) {
                add_term(theirs, i % 4u, lane + i % 4u * LANES, i / 4u, skips_zeros);
            }
        }
    }
}

// Adds the lane's octet `i` of a walked row, whose weights are component `j` of the block.
fn add_term(weights: Block, j: u32, place: u32, i: u32, skips_zeros: bool) {
    var theirs = weights;
    let term = summed(place, min(own_octet(i), SUMMED_OCTETS - 1u));
    @unroll for (var r = 0u; r < EACH; r++) {
        if !skips_zeros || magnitude_bits(theirs[r][j]) != 0u {
            sums[r][i] = add_scaled(sums[r][i], term, theirs[r][j]);
        }
    }
}

// Adds up the sums of the lanes with the same columns. The whole workgroup must call it.
fn merge_sharers() {
    @unroll for (var half = 0u; half < 2u * u32(SHARERS > 1u); half++) {
        workgroupBarrier();
        @unroll for (var r = 0u; r < EACH; r++) {
            weight_tile[own_place(r) * WEIGHT_PITCH + thread % LANES] = sums[r][0][half];
        }
        workgroupBarrier();
        @unroll for (var i = 0u; i < EACH * (SHARERS - 1u); i++) {
            let lane = (thread + (i / EACH + 1u) * COLUMN_LANES) % LANES;
            sums[i % EACH][0][half] += weight_tile[own_place(i % EACH) * WEIGHT_PITCH + lane];
        }
    }
}

fn emit_sums(r: u32, row: u32, factor: f32) {
    if thread % LANES < COLUMN_LANES {
        @unroll for (var i = 0u; i < LANE_OCTETS * 2u; i++) {
            emit_quad(row, own_octet(i / 2u) * 8u + i % 2u * 4u, sums[r][i / 2u][i % 2u] * factor);
        }
    }
}
