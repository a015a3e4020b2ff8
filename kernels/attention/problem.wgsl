// What the attention kernels share. Both keep a running softmax: the largest score so far, and
// sums relative to it. That maximum starts finite, so a query that sees no key never makes a NaN.

override QUERIES: u32;
override CELLS: u32;       // keys in all
override KEY_HEADS: u32;
override GROUP_HEADS: u32; // query heads for each key head
override SCALE: f32;
override SOFT_CAP: f32;    // 0 for none

fn all_heads() -> u32 {
    return KEY_HEADS * GROUP_HEADS;
}

// The first key that a query sees, and the end.
fn visible(token: u32) -> vec2<u32> {
    let start = clamp(ranges(token * 2u), 0, i32(CELLS));
    return vec2<u32>(vec2(start, clamp(ranges(token * 2u + 1u), start, i32(CELLS))));
}

fn capped(score: f32) -> f32 {
    if SOFT_CAP == 0.0 {
        return score;
    }
    return SOFT_CAP * stable_tanh(score / SOFT_CAP);
}

// Ends a query's softmax. Returns the factor for its weighted sum of values.
fn conclude(row: u32, largest: f32, total: f32, stores: bool) -> f32 {
    let sink = sinks(row % all_heads());
    let shift = max(largest, sink);
    let denominator = total * exp(largest - shift) + exp(sink - shift);
    let is_empty = magnitude_bits(denominator) == 0u;
    if stores {
        second_destination_store(row, select(shift + log(denominator), -FLOAT_MAX, is_empty));
    }
    return select(exp(largest - shift) / denominator, 0.0, is_empty);
}
