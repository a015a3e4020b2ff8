// Finds the K largest values in each window of a row by counting, for every element, how many
// come before it in the order. That count is its place in the result.
//
// A short row is one window. A long one is cut into many, whose winners meet in a later dispatch.
// Expert routing adds a score before the choice and a weighting after it; it needs the whole row
// in one workgroup.

override LEN: u32;
override WINDOW: u32;
override K: u32;
override SCORE: u32;     // 0 plain, 1 softmax, 2 sigmoid, 3 sqrt(softplus)
override WEIGHTING: u32; // 0 plain, 1 softmax, 2 divided by their clamped sum
override LOW: f32;
override HIGH: f32;

// CRITICS neighbouring threads share the comparisons for each of their OWNED elements.
const OWNERS = THREADS / CRITICS;
// The elements that a workgroup ranks, and that it compares them with at a time.
const BLOCK = OWNERS * OWNED;

var<workgroup> rival_keys: array<vec4<u32>, BLOCK / 4u>;

var<private> row: u32;
var<private> values: array<f32, OWNED>;

// Past the row's end it is -inf, which loses every tie by its position.
fn logit(column: u32) -> f32 {
    return select(from_bits(MINUS_INFINITY_BITS), x(row * LEN + min(column, LEN - 1u)), column < LEN);
}

// The sum of the values that count. Critics hold copies, so only the first of them takes part.
fn sum_of(counts: array<bool, OWNED>) -> f32 {
    var sum = 0.0;
    @unroll for (var i = 0u; i < OWNED; i++) {
        sum += select(0.0, values[i], counts[i] && thread % CRITICS == 0u);
    }
    return team_sum(sum);
}

// Turns the values into the softmax of those that count: zeros if all are -inf.
fn softmax(counts: array<bool, OWNED>) {
    var largest = -FLOAT_MAX;
    @unroll for (var i = 0u; i < OWNED; i++) {
        largest = max(largest, select(-FLOAT_MAX, values[i], counts[i]));
    }
    largest = team_max(largest);
    @unroll for (var i = 0u; i < OWNED; i++) {
        values[i] = exp(values[i] - largest);
    }
    let total = sum_of(counts);
    divide_by(select(total, 1.0, magnitude_bits(total) == 0u));
}

fn divide_by(divisor: f32) {
    @unroll for (var i = 0u; i < OWNED; i++) {
        values[i] /= divisor;
    }
}

// How many of the rivals in shared memory, which start at position `base`, come before this one.
fn rivals_before(key: u32, position: u32, base: u32) -> u32 {
    const QUADS = BLOCK / 4u / CRITICS;
    const BURST = min(QUADS, 8u);
    var count = 0u;
    for (var burst = 0u; burst < QUADS; burst += BURST) {
        @unroll for (var i = 0u; i < BURST; i++) {
            let quad = (burst + i) * CRITICS + thread % CRITICS;
            // An earlier rival also wins a tie.
            let is_earlier = vec4(base + quad * 4u) + vec4(0u, 1u, 2u, 3u) < vec4(position);
            let wins = vec4<u32>(rival_keys[quad] > vec4(key) - vec4<u32>(is_earlier));
            count += wins.x + wins.y + wins.z + wins.w;
        }
    }
    return count;
}

fn run(group: u32) {
    let blocks = div_ceil(WINDOW, BLOCK);
    let windows = div_ceil(LEN, WINDOW);
    let window = group / blocks;
    row = window / windows;
    let start = window % windows * WINDOW;
    let first_owned = group % blocks * BLOCK + thread / CRITICS;

    var exists: array<bool, OWNED>;
    var biases: array<f32, OWNED>;
    @unroll for (var i = 0u; i < OWNED; i++) {
        let column = start + first_owned + i * OWNERS;
        exists[i] = first_owned + i * OWNERS < WINDOW;
        biases[i] = bias(row * LEN + min(column, LEN - 1u));
        values[i] = logit(column);
        if SCORE == 2u {
            values[i] = sigmoid(values[i]);
        } else if SCORE == 3u {
            values[i] = sqrt(softplus(values[i]));
        }
    }
    if SCORE == 1u {
        softmax(exists);
    }

    var ranks = array<u32, OWNED>();
    for (var base = 0u; base < WINDOW; base += BLOCK) {
        @unroll for (var i = 0u; i < OWNED; i++) {
            let at = thread / CRITICS + i * OWNERS;
            var rival = values[i] + biases[i];
            if blocks > 1u {
                rival = logit(start + base + at);
            }
            if thread % CRITICS == 0u {
                rival_keys[at / 4u][at % 4u] = select(0u, order_key(rival), base + at < WINDOW);
            }
        }
        workgroupBarrier();
        @unroll for (var i = 0u; i < OWNED; i++) {
            ranks[i] += rivals_before(order_key(values[i] + biases[i]), first_owned + i * OWNERS, base);
        }
        if blocks > 1u {
            workgroupBarrier();
        }
    }

    var is_chosen: array<bool, OWNED>;
    @unroll for (var i = 0u; i < OWNED; i++) {
        ranks[i] = critics_sum(ranks[i]);
        is_chosen[i] = ranks[i] < K && exists[i];
    }
    if WEIGHTING == 1u {
        softmax(is_chosen);
    } else if WEIGHTING == 2u {
        let total = sum_of(is_chosen);
        divide_by(select(min(max(total, LOW), HIGH), total, is_nan(total)));
    }
    @unroll for (var i = 0u; i < OWNED; i++) {
        if is_chosen[i] && thread % CRITICS == 0u {
            let column = min(start + first_owned + i * OWNERS, LEN - 1u);
            emit(window * K + ranks[i], values[i]);
            second_destination_store(window * K + ranks[i], positions(row * LEN + column));
        }
    }
}
