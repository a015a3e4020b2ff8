// How `skinny.wgsl` gets its right factors. The subgroups of a depth group round a step's
// activations to f16, after the norm's gain, and pass them on through shared memory. Each token's
// step is scaled by a power of two into f16's range, so no pass over the whole row comes first.
//
// Eight lanes stage one step of a token, each with one quad of every chunk.

@uses common/known_layout, matmul/product, matmul/skinny;
@requires const ROW_GROUPS, TOKENS, STEPS: u32;
@requires alias Right;
@requires fn x_4, gain_4(index: u32) -> vec4<f32>;
@requires fn x_quad, gain_quad(row: u32, column: u32) -> vec4<f32>;

// In quads of f16. One of padding puts the chunks that a subgroup reads in different banks.
const CHUNK_PITCH = 9u;
const TOKEN_PITCH = STEP_CHUNKS * CHUNK_PITCH;
// The tokens, then the factors that undo their scaling.
const STAGED_SIZE = TOKENS * TOKEN_PITCH + TOKENS / 2u;
// In a turn, a subgroup stages one step of four tokens.
const TURNS = (STEPS * TOKENS / 4u + ROW_GROUPS - 1u) / ROW_GROUPS;

var<private> x_in_flight: array<mat4x4<f32>, TURNS>;
var<private> gains_in_flight: array<mat4x4<f32>, TURNS>;
var<private> squares: array<f32, TURNS>;

fn staged_step(i: u32) -> u32 {
    return select(i * ROW_GROUPS + row_group(), row_group(), ROW_GROUPS % STEPS == 0u) % STEPS;
}

fn staged_token(i: u32) -> u32 {
    return (i * ROW_GROUPS + row_group()) / STEPS * 4u + thread % 32u / 8u;
}

// Whether the turns come out even, or else this lane has a token in turn `i`.
fn stages(i: u32) -> bool {
    return TURNS * ROW_GROUPS * 4u == STEPS * TOKENS || staged_token(i) < TOKENS;
}

fn request_activations(first: u32) {
    @unroll for (var i = 0u; i < TURNS; i++) {
        let row = min(first_token + staged_token(i), last_token) / X_SHARE;
        @unroll for (var chunk = 0u; chunk < STEP_CHUNKS; chunk++) {
            let column = (first + staged_step(i) * STEP_CHUNKS + chunk) * 32u + thread % 8u * 4u;
            if has_whole_rounds() {
                x_in_flight[i][chunk] = x_4(row * DEPTH + column);
                gains_in_flight[i][chunk] = gain_4(row * DEPTH + column);
            } else {
                x_in_flight[i][chunk] = x_quad(row, column);
                gains_in_flight[i][chunk] = gain_quad(row, column);
            }
        }
    }
}

fn stage(first_buffer: u32) {
    @unroll for (var i = 0u; i < TURNS; i++) {
        var gained: mat4x4<f32>;
        // The sum of magnitudes bounds them well enough, and is cheaper to find than the largest.
        var bound = 0.0;
        @unroll for (var chunk = 0u; chunk < STEP_CHUNKS; chunk++) {
            let values = x_in_flight[i][chunk];
            squares[i] = add_dot(squares[i], values, values);
            gained[chunk] = values * gains_in_flight[i][chunk];
            bound += sum4(abs(gained[chunk]));
        }
        @unroll for (var bit = 0u; bit < 3u; bit++) {
            bound += subgroupShuffleXor(bound, 1u << bit);
        }
        let scale = half_range_factor(bound);
        let buffer = first_buffer + staged_step(i);
        let token = staged_token(i);
        if stages(i) {
            let start = buffer * STAGED_SIZE + token * TOKEN_PITCH + thread % 8u;
            @unroll for (var chunk = 0u; chunk < STEP_CHUNKS; chunk++) {
                // In the order of `chunk_halves.wgsl`.
                let scaled = gained[chunk] * scale;
                let words = vec2(pack2x16float(scaled.xz), pack2x16float(scaled.yw));
                pairs[start + chunk * CHUNK_PITCH] = bitcast<vec2<f32>>(words);
            }
            if thread % 8u == 0u {
                pairs[buffer * STAGED_SIZE + TOKENS * TOKEN_PITCH + token / 2u][token % 2u] = 1.0 / scale;
            }
        }
    }
}

// For every token, the k-th four elements of each chunk. Columns without a token are never stored.
fn token_fragment(buffer: u32, k: u32) -> Right {
    let token = lane_line() % TOKENS;
    let at = buffer * STAGED_SIZE + token * TOKEN_PITCH + lane_pair() * CHUNK_PITCH + k;
    var late = vec2(0.0);
    if TOKENS > 8u {
        late = pairs[at + 8u * TOKEN_PITCH];
    }
    return right_of(bitcast<vec4<u32>>(vec4(pairs[at], late)));
}

// For the four tokens whose sums this lane holds.
fn token_factors(buffer: u32) -> vec4<f32> {
    let start = buffer * STAGED_SIZE + TOKENS * TOKEN_PITCH;
    let lines = (lane_pair() + vec2(0u, 4u)) % (TOKENS / 2u);
    return vec4(pairs[start + lines.x], pairs[start + lines.y]);
}

// Stores the sums of x's squares, for two tokens every `pitch` pairs.
fn store_squares(start: u32, pitch: u32) {
    @unroll for (var i = 0u; i < TURNS; i++) {
        var sum = squares[i];
        @unroll for (var bit = 0u; bit < 3u; bit++) {
            sum += subgroupShuffleXor(sum, 1u << bit);
        }
        let token = staged_token(i);
        if stages(i) && thread % 8u == 0u {
            pairs[start + token / 2u * pitch + staged_step(i)][token % 2u] = sum;
        }
    }
}
