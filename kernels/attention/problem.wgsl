// What the attention kernels share. They keep a running softmax: the largest score so far, and
// sums relative to it. That maximum starts finite, so a query that sees no key never makes a NaN.

@requires fn ranges(index: u32) -> i32;
@requires fn mask, sinks(index: u32) -> f32;
@requires fn second_destination_store(index: u32, value: f32);

@varying override BATCHES: u32;
@varying override QUERIES: u32; // in each batch
@varying override CELLS: u32; // keys in each batch
override KEY_HEADS: u32;
override GROUP_HEADS: u32; // query heads for each key head
override SCALE: f32;
override SOFT_CAP: f32; // 0 for none
override MASKED: bool;
override MAX_BIAS: f32; // 0 for slopes of 1
override STEEP_HEADS: u32; // the largest power of two of heads
override FIRST_HEAD: u32; // where this is a part of a node's heads

const QUAD = vec4(0u, 1u, 2u, 3u);

// Whose keys the workgroup reads.
var<private> batch: u32;
var<private> key_head: u32;

fn all_heads() -> u32 {
    return KEY_HEADS * GROUP_HEADS;
}

// The (query, head) pairs that share a key head.
fn all_pairs() -> u32 {
    return QUERIES * GROUP_HEADS;
}

// Sets `batch` and `key_head`, and returns which of their tiles the workgroup has.
fn take_tile(group: u32) -> u32 {
    key_head = group % KEY_HEADS;
    batch = group / KEY_HEADS % BATCHES;
    return group / (KEY_HEADS * BATCHES);
}

// Takes a tile of `size` pairs, and returns its first. Under a causal mask the last queries have
// the most keys, so they start first.
fn take_pairs(group: u32, size: u32) -> u32 {
    return (div_ceil(all_pairs(), size) - 1u - take_tile(group)) * size;
}

// The row of the queries, the mask and the output.
fn pair_row(pair: u32) -> u32 {
    let token = batch * QUERIES + pair / GROUP_HEADS;
    return token * all_heads() + key_head * GROUP_HEADS + pair % GROUP_HEADS;
}

// The first key that a query sees, and the end.
fn visible(token: u32) -> vec2<u32> {
    let at = (batch * QUERIES + token) * 2u;
    let start = clamp(ranges(at), 0, i32(CELLS));
    return vec2<u32>(vec2(start, clamp(ranges(at + 1u), start, i32(CELLS))));
}

fn are_within(cells: vec4<u32>, range: vec2<u32>) -> vec4<bool> {
    return (cells >= vec4(range.x)) & (cells < vec4(range.y));
}

fn biases_of(row: u32, cells: vec4<u32>) -> vec4<f32> {
    let at = row * CELLS + min(cells, vec4(CELLS - 1u));
    return vec4(mask(at.x), mask(at.y), mask(at.z), mask(at.w));
}

fn are_shown(biases: vec4<f32>) -> vec4<bool> {
    return bitcast<vec4<u32>>(biases) != vec4(MINUS_INFINITY_BITS);
}

fn hide(scores: vec4<f32>, is_seen: vec4<bool>) -> vec4<f32> {
    return select(vec4(from_bits(MINUS_INFINITY_BITS)), scores, is_seen);
}

// ALiBi's factor on a row's mask. The heads past a power of two fall between the others.
fn slope(row: u32) -> f32 {
    if MAX_BIAS == 0.0 {
        return 1.0;
    }
    let head = FIRST_HEAD + row % all_heads();
    let steps = select(f32(head - STEEP_HEADS) + 0.5, f32(head + 1u), head < STEEP_HEADS);
    return exp2(-MAX_BIAS * steps / f32(STEEP_HEADS));
}

fn capped(score: f32) -> f32 {
    if SOFT_CAP == 0.0 {
        return score;
    }
    return SOFT_CAP * stable_tanh(score / SOFT_CAP);
}

fn capped_4(scores: vec4<f32>) -> vec4<f32> {
    return vec4(capped(scores.x), capped(scores.y), capped(scores.z), capped(scores.w));
}

// Ends a query's softmax. Returns the factor for its weighted sum of values.
fn conclude(row: u32, largest: f32, total: f32, stores: bool) -> f32 {
    let sink = sinks(row % all_heads());
    let shift = max(largest, sink);
    let denominator = total * exp(largest - shift) + exp(sink - shift);
    if stores {
        second_destination_store(row * 2u, shift);
        second_destination_store(row * 2u + 1u, denominator);
    }
    return select(exp(largest - shift) / denominator, 0.0, magnitude_bits(denominator) == 0u);
}
