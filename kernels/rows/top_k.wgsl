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

// The elements that a workgroup ranks, and that it compares them with at a time.
const BLOCK = THREADS * OWNED;

var<workgroup> rival_keys: array<vec4<u32>, BLOCK / 4u>;

var<private> row: u32;
var<private> softmax_shift: f32;
var<private> softmax_factor: f32;

fn prepare_softmax() {
    var largest = -FLOAT_MAX;
    for (var column = thread; column < LEN; column += THREADS) {
        largest = max(largest, x(row * LEN + column));
    }
    softmax_shift = team_max(largest);
    var sum = 0.0;
    for (var column = thread; column < LEN; column += THREADS) {
        sum += exp(x(row * LEN + column) - softmax_shift);
    }
    let total = team_sum(sum);
    softmax_factor = select(1.0 / total, 0.0, magnitude_bits(total) == 0u);
}

// Past the row's end it is -inf, which loses every tie by its position.
fn score(column: u32) -> f32 {
    if column >= LEN {
        return from_bits(MINUS_INFINITY_BITS);
    }
    let value = x(row * LEN + column);
    switch SCORE {
        case 1u: { return exp(value - softmax_shift) * softmax_factor; }
        case 2u: { return sigmoid(value); }
        case 3u: { return sqrt(softplus(value)); }
        default: { return value; }
    }
}

fn key(column: u32) -> u32 {
    return order_key(score(column) + bias(row * LEN + min(column, LEN - 1u)));
}

fn run(group: u32) {
    let blocks = div_ceil(WINDOW, BLOCK);
    let windows = div_ceil(LEN, WINDOW);
    let window = group / blocks;
    row = window / windows;
    let start = window % windows * WINDOW;
    let first_owned = group % blocks * BLOCK + thread;
    if SCORE == 1u {
        prepare_softmax();
    }

    var keys: array<u32, OWNED>;
    var ranks = array<u32, OWNED>();
    var values: array<f32, OWNED>;
    @unroll for (var i = 0u; i < OWNED; i++) {
        keys[i] = key(start + first_owned + i * THREADS);
        values[i] = score(start + first_owned + i * THREADS);
    }
    for (var base = 0u; base < WINDOW; base += BLOCK) {
        workgroupBarrier();
        @unroll for (var i = 0u; i < OWNED; i++) {
            let at = thread + i * THREADS;
            var rival = keys[i];
            if blocks > 1u {
                rival = key(start + base + at);
            }
            rival_keys[at / 4u][at % 4u] = select(0u, rival, base + at < WINDOW);
        }
        workgroupBarrier();
        for (var quad = 0u; quad < div_ceil(min(WINDOW, BLOCK), 4u); quad++) {
            let rivals = rival_keys[quad];
            let rival_positions = vec4(base + quad * 4u) + vec4(0u, 1u, 2u, 3u);
            @unroll for (var i = 0u; i < OWNED; i++) {
                // An earlier rival also wins a tie.
                let is_earlier = rival_positions < vec4(first_owned + i * THREADS);
                let wins = vec4<u32>(rivals > vec4(keys[i]) - vec4<u32>(is_earlier));
                ranks[i] += wins.x + wins.y + wins.z + wins.w;
            }
        }
    }

    var is_chosen: array<bool, OWNED>;
    var largest = -FLOAT_MAX;
    @unroll for (var i = 0u; i < OWNED; i++) {
        is_chosen[i] = ranks[i] < K && first_owned + i * THREADS < WINDOW;
        largest = max(largest, select(-FLOAT_MAX, values[i], is_chosen[i]));
    }
    if WEIGHTING == 1u {
        largest = team_max(largest);
        @unroll for (var i = 0u; i < OWNED; i++) {
            values[i] = exp(values[i] - largest);
        }
    }
    var divisor = 1.0;
    if WEIGHTING != 0u {
        var sum = 0.0;
        @unroll for (var i = 0u; i < OWNED; i++) {
            sum += select(0.0, values[i], is_chosen[i]);
        }
        let total = team_sum(sum);
        divisor = select(min(max(total, LOW), HIGH), total, is_nan(total));
    }

    @unroll for (var i = 0u; i < OWNED; i++) {
        if is_chosen[i] {
            let column = min(start + first_owned + i * THREADS, LEN - 1u);
            emit(window * K + ranks[i], select(values[i] / divisor, values[i], WEIGHTING == 0u));
            second_destination_store(window * K + ranks[i], positions(row * LEN + column));
        }
    }
}
