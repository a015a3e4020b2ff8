// The mask in `tile.wgsl`. A tile of keys that none of the workgroup's rows sees is skipped.

@uses attention/problem, attention/tile;
@requires fn mask_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn group_or(value: u32) -> u32;

// For this lane's keys: what is added to their scores, or -inf where they are hidden.
var<private> biases: array<vec4<f32>, LANE_OCTETS * 2u>;

fn request_mask(row: u32, base: u32) {
    @unroll for (var quad = 0u; quad < LANE_OCTETS * 2u; quad++) {
        let first = base + first_own_key() + quad * 4u;
        if CELLS % 4u == 0u {
            biases[quad] = mask_quad(row, first);
        } else {
            biases[quad] = biases_of(row, first + QUAD);
        }
    }
}

// Hides what is out of range too. Returns one bit for each key of the tile that some row sees.
fn settle_mask(base: u32, span: vec2<u32>) -> u32 {
    let own_span = vec2(max(range.x, span.x), min(range.y, span.y));
    var bits = vec4(0u);
    @unroll for (var quad = 0u; quad < LANE_OCTETS * 2u; quad++) {
        let keys = first_own_key() + quad * 4u + QUAD;
        let is_seen = are_within(base + keys, own_span) & are_shown(biases[quad]);
        biases[quad] = hide(biases[quad], is_seen);
        bits |= vec4<u32>(is_seen) << keys;
    }
    return group_or(bits.x | bits.y | bits.z | bits.w);
}

fn apply_mask(row: u32) {
    @unroll for (var quad = 0u; quad < LANE_OCTETS * 2u; quad++) {
        scores[quad] = hide(fma(vec4(slope(row)), biases[quad], scores[quad]), are_shown(biases[quad]));
    }
}
