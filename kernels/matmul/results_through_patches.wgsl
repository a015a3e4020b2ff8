// The portable way for `tile_cooperative.wgsl` to get its results: each subgroup passes its sums
// through a patch of the tiles' memory.

@uses matmul/tile_cooperative;
@requires const SIDE, MATRICES: u32;
@requires alias Sums;

const PATCH_PITCH = SIDE / 4u + 1u;
const PATCH_SIZE = MATRICES * SIDE * PATCH_PITCH;

// The line of a matrix that a row of weights goes into.
fn line_of(row: u32) -> u32 {
    return row;
}

fn lane_results(first: Sums, second: Sums) -> LaneResults {
    let starts = subgroup * PATCH_SIZE + vec2(0u, PATCH_SIZE - SIDE * PATCH_PITCH);
    let first_corner = &tiles[starts.x];
    let second_corner = &tiles[starts.y];
    let pitch = PATCH_PITCH;
    coopStoreT(first, first_corner, pitch);
    if MATRICES == 2u {
        coopStoreT(second, second_corner, pitch);
    }
    subgroupBarrier();
    var results: LaneResults;
    @unroll for (var j = 0u; j < LANE_QUADS; j++) {
        let at = starts + in_patch(j).x * PATCH_PITCH + in_patch(j).y;
        results[j] = mat2x4(tiles[at.x], tiles[at.y]);
    }
    subgroupBarrier();
    return results;
}
