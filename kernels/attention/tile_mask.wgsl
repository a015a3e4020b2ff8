// The mask in `tile.wgsl`. A tile of keys that none of the workgroup's rows sees is skipped.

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

// Hides what is out of range too. Returns whether some row sees some key of the tile.
fn settle_mask(base: u32, span: vec2<u32>) -> bool {
    let own_span = vec2(max(range.x, span.x), min(range.y, span.y));
    var seen = vec4(false);
    @unroll for (var quad = 0u; quad < LANE_OCTETS * 2u; quad++) {
        let keys = first_own_key() + quad * 4u + QUAD;
        let is_seen = are_within(base + keys, own_span) & are_shown(biases[quad]);
        biases[quad] = hide(biases[quad], is_seen);
        seen |= is_seen;
    }
    return group_max(u32(any(seen))) == 1u;
}

fn apply_mask(row: u32) {
    @unroll for (var quad = 0u; quad < LANE_OCTETS * 2u; quad++) {
        scores[quad] = hide(scores[quad] + slope(row) * biases[quad], are_shown(biases[quad]));
    }
}
