// What attention's gradients share. The probabilities are made again, a block at a time, from the
// scores and each softmax's shift and denominator. With g the gradient of the output,
//
//     dV = Pᵀ g,    dS = P ∘ (g Vᵀ - g·output),    dQ = dS K,    dK = dSᵀ Q.
//
// Each row of a gradient is summed by one team in a fixed order, so there are no atomics.

@uses attention/problem;
@requires const OF_VALUES: bool;
@requires fn statistics(index: u32) -> f32;

struct Query {
    row: u32,
    range: vec2<u32>,
    shift: f32,
    factor: f32, // 1 / the denominator
    overlap: f32, // g·output
}

// Pairs from `end` on see nothing.
fn query_of(pair: u32, end: u32) -> Query {
    let live = min(pair, end - 1u);
    let row = pair_row(live);
    let range = select(vec2(0u), visible(live / GROUP_HEADS), pair < end);
    let factor = softmax_factor(statistics(row * 3u + 1u));
    return Query(row, range, statistics(row * 3u), factor, statistics(row * 3u + 2u));
}

// Beside a mask such as -1e9, scores round to multiples of 64. The subtraction must see the same
// rounded score as the forward pass did, and if it still differs, 1 bounds the damage.
fn probability(query: Query, score: f32) -> f32 {
    @precise
    let share = exp(score - query.shift) * query.factor;
    return select(share, 1.0, share > 1.0);
}

// The factor with which the walked row enters the own row's gradient, but for SCALE.
fn weight(query: Query, cell: u32, bias: f32, key_dot: f32, value_dot: f32) -> f32 {
    let score = capped(key_dot * SCALE);
    var result = probability(query, fma(slope(query.row), bias, score));
    if !OF_VALUES {
        result *= value_dot - query.overlap;
        if SOFT_CAP != 0.0 {
            result *= 1.0 - (score / SOFT_CAP) * (score / SOFT_CAP);
        }
    }
    let is_in_range = cell >= query.range.x && cell < query.range.y;
    return select(0.0, result, is_in_range && bitcast<u32>(bias) != MINUS_INFINITY_BITS);
}
