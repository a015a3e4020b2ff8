// Takes the largest of a team's order keys, one after another. Each thread has BURST quads of them,
// KEY_STRIDE columns apart.

@requires const BURST, KEY_STRIDE: u32;
@requires fn team_best(key_and_column: vec2<u32>) -> vec2<u32>;

const TAKEN = 0u; // below every order key

var<private> keys: array<vec4<u32>, BURST>;

// `first` is the column of the thread's first key.
fn key_columns(first: u32, i: u32) -> vec4<u32> {
    return first + i * KEY_STRIDE + vec4(0u, 1u, 2u, 3u);
}

// Returns the column of the largest key that is left, the lowest on a tie.
fn take_best(first: u32) -> u32 {
    var best = vec4(TAKEN);
    @unroll for (var i = 0u; i < BURST; i++) {
        best = max(best, keys[i]);
    }
    let key = max(max(best.x, best.y), max(best.z, best.w));
    var lowest = vec4(NOWHERE);
    @unroll for (var i = BURST; i > 0u; i--) {
        lowest = select(lowest, key_columns(first, i - 1u), keys[i - 1u] == vec4(key));
    }
    let column = team_best(vec2(key, min(min(lowest.x, lowest.y), min(lowest.z, lowest.w)))).y;
    @unroll for (var i = 0u; i < BURST; i++) {
        keys[i] = select(keys[i], vec4(TAKEN), key_columns(first, i) == vec4(column));
    }
    return column;
}
