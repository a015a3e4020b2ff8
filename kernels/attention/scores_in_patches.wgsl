// The portable softmax of `tile.wgsl`. The layout of a cooperative matrix is opaque, so scores and
// weights pass through the subgroup's patch of shared memory, where ROW_LANES lanes take each row.

@uses attention/tile, common/matrices;
@requires const SIDE, TILE_KEYS, SLICES: u32;
@requires alias Sums, Left, LeftBits;

const OWN_ROWS = 1u;
const ROW_LANES = SUBGROUP / SIDE;
// Neighbouring lanes take neighbouring rows, which keeps them in different banks.
const LANE_STRIDE = SIDE;
const PATCH_PITCH = TILE_KEYS / 4u + 1u;

fn own_row(r: u32) -> u32 {
    return thread % SIDE;
}

fn own_key(quad: u32) -> u32 {
    return (row_lane() * LANE_QUADS + quad) * 4u;
}

fn tile_line(cell: u32) -> u32 {
    return cell;
}

fn keep_dots(n: u32, dots: Sums) {
    let corner = &patches[patch_start() + n * (SIDE / 4u)];
    let pitch = PATCH_PITCH;
    coopStoreT(dots, corner, pitch);
}

fn wait_for_slices() {
    if SLICES == 1u {
        subgroupBarrier();
    } else {
        workgroupBarrier();
    }
}

// Every slice adds the same dots in the same order.
fn gather_dots() {
    wait_for_slices();
    const PATCH_SIZE = SIDE * PATCH_PITCH;
    @unroll for (var quad = 0u; quad < LANE_QUADS; quad++) {
        let first = patch_row(0u) - subgroup % SLICES * PATCH_SIZE + own_key(quad) / 4u;
        scores[0][quad] = patches[first];
        @unroll for (var slice = 1u; slice < SLICES; slice++) {
            scores[0][quad] += patches[first + slice * PATCH_SIZE];
        }
    }
    wait_for_slices();
}

fn by_row(values: array<f32, OWN_ROWS>) -> Sums {
    for (var quad = row_lane(); quad < SIDE / 4u; quad += ROW_LANES) {
        patches[patch_row(0u) + quad] = vec4(values[0]);
    }
    subgroupBarrier();
    let matrix = coopLoadT<Sums>(&patches[patch_start()], PATCH_PITCH);
    subgroupBarrier();
    return matrix;
}

fn keep_weights(r: u32, octet: u32, weights: mat2x4<f32>) {
    patches[patch_row(0u) + own_key(octet * 2u) / 8u] = bitcast<vec4<f32>>(pack_octet(weights));
}

fn weight_fragment(k: u32) -> Left {
    return left_from_bits(coopLoadT<LeftBits>(&patches[patch_start() + k * (SIDE / 8u)], PATCH_PITCH));
}
