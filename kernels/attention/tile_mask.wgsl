// The mask in `tile.wgsl`. A tile of keys that none of the workgroup's rows sees is skipped.

@uses attention/problem, attention/tile;
@requires const OWN_ROWS: u32;
@requires fn own_key(quad: u32) -> u32;
@requires fn mask_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn group_any(flag: u32) -> u32;

// For this lane's keys: what is added to their scores, or -inf where they are hidden.
var<private> biases: array<array<vec4<f32>, LANE_QUADS>, OWN_ROWS>;

fn request_mask(base: u32) {
    @unroll for (var i = 0u; i < OWN_ROWS * LANE_QUADS; i++) {
        let r = i / LANE_QUADS;
        let first = base + own_key(i % LANE_QUADS);
        if CELLS % 4u == 0u {
            biases[r][i % LANE_QUADS] = mask_quad(rows[r].index, first);
        } else {
            biases[r][i % LANE_QUADS] = biases_of(rows[r].index, first + QUAD);
        }
    }
}

// Hides what is out of range too. Returns whether any of the workgroup's rows sees a key of the tile.
fn settle_mask(base: u32, span: vec2<u32>) -> bool {
    var shown = vec4(0u);
    @unroll for (var i = 0u; i < OWN_ROWS * LANE_QUADS; i++) {
        let r = i / LANE_QUADS;
        let quad = i % LANE_QUADS;
        biases[r][quad] = hide(biases[r][quad], are_within(base + own_key(quad) + QUAD, range_in(r, span)));
        shown |= bitcast<vec4<u32>>(biases[r][quad]) ^ vec4(MINUS_INFINITY_BITS);
    }
    return group_any(u32((shown.x | shown.y | shown.z | shown.w) != 0u)) != 0u;
}

fn apply_mask(r: u32) {
    @unroll for (var quad = 0u; quad < LANE_QUADS; quad++) {
        let biased = fma(vec4(slope(rows[r].index)), biases[r][quad], scores[r][quad]);
        scores[r][quad] = hide(biased, are_shown(biases[r][quad]));
    }
}
