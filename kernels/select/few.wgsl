// Selects a few values by taking the largest that is left, K times, from a burst in registers.
//
// Expert routing adds a score before the choice and a weighting after it. It needs whole rows.

@uses rows/bursts, rows/rows, select/take_best, select/winners;
@requires const BURST, OWNED, TEAM: u32;
@requires fn team_max, team_sum(value: f32) -> f32;
@requires fn bias_quad(row: u32, column: u32) -> vec4<f32>;

override SCORE: u32; // 0 plain, 1 softmax, 2 sigmoid, 3 sqrt(softplus)
override WEIGHTING: u32; // 0 plain, 1 softmax, 2 divided by their clamped sum
override HAS_BIAS: bool;
override LOW: f32;
override HIGH: f32;

const KEY_STRIDE = STRIDE;

// For the softmax of the row.
var<private> largest: f32;
var<private> factor: f32;
// The winner of rank r stays with member r % TEAM, which so has up to OWNED.
var<private> weights: array<f32, OWNED>;

fn own_rank(i: u32) -> u32 {
    return i * TEAM + thread % TEAM;
}

fn score(logit: f32) -> f32 {
    switch SCORE {
        case 1u: { return exp(logit - largest) * factor; }
        case 2u: { return sigmoid(logit); }
        case 3u: { return sqrt(softplus(logit)); }
        default: { return logit; }
    }
}

fn measure_softmax(first: u32) {
    largest = -FLOAT_MAX;
    @unroll for (var i = 0u; i < BURST; i++) {
        largest = max(largest, max4(within_part(burst[i], first, i, -FLOAT_MAX)));
    }
    largest = team_max(largest);
    var sums = vec4(0.0);
    @unroll for (var i = 0u; i < BURST; i++) {
        sums += within_part(exp(burst[i] - largest), first, i, 0.0);
    }
    factor = softmax_factor(team_sum(sum4(sums)));
}

fn sum_of_weights() -> f32 {
    var sum = 0.0;
    @unroll for (var i = 0u; i < OWNED; i++) {
        sum += select(0.0, weights[i], own_rank(i) < K);
    }
    return team_sum(sum);
}

fn weigh() {
    var divisor: f32;
    if WEIGHTING == 1u {
        var most = -FLOAT_MAX;
        @unroll for (var i = 0u; i < OWNED; i++) {
            most = max(most, select(-FLOAT_MAX, weights[i], own_rank(i) < K));
        }
        most = team_max(most);
        @unroll for (var i = 0u; i < OWNED; i++) {
            weights[i] = exp(weights[i] - most);
        }
        let total = sum_of_weights();
        divisor = select(total, 1.0, magnitude_bits(total) == 0u);
    } else {
        let total = sum_of_weights();
        divisor = select(min(max(total, LOW), HIGH), total, is_nan(total));
    }
    @unroll for (var i = 0u; i < OWNED; i++) {
        weights[i] /= divisor;
    }
}

fn process(row: u32, first: u32) {
    load_burst(row, first);
    var biases: array<vec4<f32>, BURST>;
    @unroll for (var i = 0u; i < BURST; i++) {
        biases[i] = bias_quad(row, first + i * STRIDE);
    }
    if SCORE == 1u {
        measure_softmax(first);
    }
    @unroll for (var i = 0u; i < BURST; i++) {
        let logits = burst[i];
        let scores = vec4(score(logits.x), score(logits.y), score(logits.z), score(logits.w));
        let lowest = from_bits(MINUS_INFINITY_BITS);
        // Even adding zero could flush a subnormal score, and `matmul/own_expert.wgsl` would disagree.
        let biased = select(scores, scores + biases[i], HAS_BIAS);
        keys[i] = order_keys(within_part(biased, first, i, lowest));
    }

    var columns: array<u32, OWNED>;
    for (var rank = 0u; rank < K; rank++) {
        let column = take_best(first);
        @unroll for (var i = 0u; i < OWNED; i++) {
            columns[i] = select(columns[i], column, own_rank(i) == rank);
        }
    }
    @unroll for (var i = 0u; i < OWNED; i++) {
        weights[i] = score(candidate(row, columns[i]));
    }
    if WEIGHTING != 0u {
        weigh();
    }
    @unroll for (var i = 0u; i < OWNED; i++) {
        if is_live && own_rank(i) < K {
            emit_winner(row, own_rank(i), columns[i], weights[i]);
        }
    }
}
