// What attention's gradients share. The probabilities are made again, a block at a time, from the
// scores and the logarithm of each softmax's denominator. With g the gradient of the output,
//
//     dV = Pᵀ g,    dS = P ∘ (g Vᵀ - g·output),    dQ = dS K,    dK = dSᵀ Q.
//
// Each row of a gradient is summed by one team in a fixed order, so there are no atomics.

struct Query {
    row: u32,
    range: vec2<u32>,
    log_sum: f32,
    overlap: f32, // g·output
}

// Pairs from `end` on see nothing.
fn query_of(pair: u32, end: u32) -> Query {
    let live = min(pair, end - 1u);
    let row = pair_row(live);
    let range = select(vec2(0u), visible(live / GROUP_HEADS), pair < end);
    return Query(row, range, statistics(row * 2u), statistics(row * 2u + 1u));
}

// The factor with which the walked row enters the own row's gradient, but for SCALE.
fn weight(query: Query, cell: u32, bias: f32, key_dot: f32, value_dot: f32) -> f32 {
    let score = capped(key_dot * SCALE);
    var result = exp(score + slope(query.row) * bias - query.log_sum);
    if !OF_VALUES {
        result *= value_dot - query.overlap;
        if SOFT_CAP != 0.0 {
            result *= 1.0 - (score / SOFT_CAP) * (score / SOFT_CAP);
        }
    }
    let is_in_range = cell >= query.range.x && cell < query.range.y;
    return select(0.0, result, is_in_range && bitcast<u32>(bias) != MINUS_INFINITY_BITS);
}
