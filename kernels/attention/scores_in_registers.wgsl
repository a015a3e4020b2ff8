// The softmax of `tile.wgsl` where the layout of the matrices is known. Scores and weights stay in
// the lanes that hold them: four lanes share two rows.

@uses attention/tile, common/known_layout;
@requires alias Sums, Left;

const OWN_ROWS = 2u;
const ROW_LANES = 4u;
const LANE_STRIDE = 1u;
// Only queries and results pass through the patch, a fragment at a time.
const PATCH_PITCH = 5u;

var<private> weight_halves: array<array<vec4<u32>, LANE_QUADS / 2u>, OWN_ROWS>;

fn own_row(r: u32) -> u32 {
    return r * 8u + lane_line();
}

fn own_key(quad: u32) -> u32 {
    return quad * 16u + lane_pair() * 4u;
}

// The order of a tile's cells makes a lane's four columns of a fragment consecutive keys.
fn tile_line(cell: u32) -> u32 {
    return cell / 16u * 16u + cell % 4u / 2u * 8u + cell % 16u / 4u * 2u + cell % 2u;
}

fn keep_dots(n: u32, dots: Sums) {
    let rows = rows_of(dots);
    scores[0][n] = rows[0];
    scores[1][n] = rows[1];
}

fn gather_dots() {}

fn by_row(values: array<f32, OWN_ROWS>) -> Sums {
    return sums_of(mat2x4(vec4(values[0]), vec4(values[1])));
}

fn keep_weights(r: u32, octet: u32, weights: mat2x4<f32>) {
    weight_halves[r][octet] = pack_octet(weights);
}

fn weight_fragment(k: u32) -> Left {
    let upper = weight_halves[0][k / 2u];
    let lower = weight_halves[1][k / 2u];
    return left_of(select(vec4(upper.xy, lower.xy), vec4(upper.zw, lower.zw), k % 2u == 1u));
}
