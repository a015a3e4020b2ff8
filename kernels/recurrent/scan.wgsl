// The linear recurrence S = S diag(decay) + (S a) bᵀ + v kᵀ, whose result is S q.
//
// The rows of a state never meet. So a team of LANES threads keeps EACH rows of one head in
// registers from the first token to the last, and only a row's dot products cross its lanes. Each
// step waits for the one before, so the operands of the next AHEAD tokens are always in flight.

@requires const LANES, QUADS, EACH, AHEAD: u32;
@requires alias Args;
@requires fn query_quad, keys_quad, decay_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn feedback_query_quad, feedback_key_quad, start_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn values(index: u32) -> f32;
@requires fn ids(index: u32) -> i32;
@requires fn fetch_args(index: u32) -> Args;
@requires fn lanes_sum(value: vec4<f32>) -> vec4<f32>;
@requires fn finish(args: Args, r0: f32);
@requires fn states_store(index: u32, value: f32);
@requires fn states_store_4(index: u32, values: vec4<f32>);
@requires fn group_min, group_max, group_sum(value: u32) -> u32;
@requires fn emit(index: u32, r0: f32);

@varying override SEQUENCES: u32;
@varying override TOKENS: u32;
override HEADS: u32;
override KEY_LEN: u32;
override VALUE_LEN: u32;
@varying override SNAPSHOTS: u32;
override PACKED: bool; // whether the sequences share the tokens, as `ids` says
override FEEDS_BACK: bool;
override READS_FIRST: bool;

const TEAMS = THREADS / LANES;

// A lane's part of a vector of KEY_LEN elements, with zeros past its end.
alias Part = array<vec4<f32>, QUADS>;

struct Token {
    query: Part,
    key: Part,
    decay: Part,
    feedback_query: Part,
    feedback_key: Part,
    values: vec4<f32>, // one for each of the team's rows
    id: u32,
    args: Args,
}

var<private> sequence: u32;
var<private> first_row: u32; // among those of all the sequence's heads
// Teams past the last row repeat it, to keep the workgroup's barriers uniform, and store nothing.
var<private> is_live: bool;
var<private> state: array<Part, EACH>;

fn all_rows() -> u32 {
    return HEADS * VALUE_LEN;
}

fn own_column(quad: u32) -> u32 {
    return (quad * LANES + thread % LANES) * 4u;
}

// Lane r stores the results of row r.
fn stores_results() -> bool {
    return is_live && thread % LANES < EACH;
}

fn fetch(position: u32) -> Token {
    let at = select(sequence * TOKENS + position, position, PACKED);
    let row = at * HEADS + first_row / VALUE_LEN;
    var token: Token;
    @unroll for (var quad = 0u; quad < QUADS; quad++) {
        token.query[quad] = query_quad(row, own_column(quad));
        token.key[quad] = keys_quad(row, own_column(quad));
        token.decay[quad] = decay_quad(row, own_column(quad));
        token.feedback_query[quad] = feedback_query_quad(row, own_column(quad));
        token.feedback_key[quad] = feedback_key_quad(row, own_column(quad));
    }
    @unroll for (var r = 0u; r < EACH; r++) {
        token.values[r] = values(at * all_rows() + first_row + r);
    }
    token.id = select(sequence, u32(ids(position)), PACKED);
    token.args = fetch_args(at * all_rows() + first_row + thread % EACH);
    return token;
}

// The dot product of each of the team's rows with a vector.
fn dots(vector: Part) -> vec4<f32> {
    var sums = vec4(0.0);
    @unroll for (var i = 0u; i < EACH * QUADS; i++) {
        // An infinite value leaves NaN in the padding of its row.
        let is_inside = own_column(i / EACH) + vec4(0u, 1u, 2u, 3u) < vec4(KEY_LEN);
        let part = select(vec4(0.0), state[i % EACH][i / EACH], is_inside | vec4(KEY_LEN == QUADS * LANES * 4u));
        sums[i % EACH] += dot4(part, vector[i / EACH]);
    }
    return lanes_sum(sums);
}

fn take(token: Token, is_own: bool) {
    var results: vec4<f32>;
    var feedback: vec4<f32>;
    if READS_FIRST {
        results = dots(token.query);
    }
    if FEEDS_BACK {
        feedback = dots(token.feedback_query);
    }
    if is_own {
        @unroll for (var i = 0u; i < EACH * QUADS; i++) {
            let r = i % EACH;
            let quad = i / EACH;
            state[r][quad] = fma(state[r][quad], token.decay[quad], token.values[r] * token.key[quad]);
            if FEEDS_BACK {
                state[r][quad] = fma(vec4(feedback[r]), token.feedback_key[quad], state[r][quad]);
            }
        }
    }
    if !READS_FIRST {
        results = dots(token.query);
    }
    let pair = select(results.xy, results.zw, thread % EACH >= 2u);
    if is_own && stores_results() {
        finish(token.args, select(pair.x, pair.y, thread % EACH % 2u == 1u));
    }
}

fn store_state(snapshot: u32) {
    @unroll for (var i = 0u; i < EACH * QUADS; i++) {
        let row = (snapshot * SEQUENCES + sequence) * all_rows() + first_row + i / QUADS;
        let column = own_column(i % QUADS);
        let quad = state[i / QUADS][i % QUADS];
        if KEY_LEN % 4u != 0u {
            @unroll for (var k = 0u; k < 4u; k++) {
                if is_live && column + k < KEY_LEN {
                    states_store(row * KEY_LEN + column + k, quad[k]);
                }
            }
        } else if is_live && column < KEY_LEN {
            states_store_4(row * KEY_LEN + column, quad);
        }
    }
}

// The sequence's first token, the end of its last, and how many it has.
fn own_tokens() -> vec3<u32> {
    if !PACKED {
        return vec3(0u, TOKENS, TOKENS);
    }
    var found = vec3(TOKENS, 0u, 0u);
    for (var base = 0u; base < TOKENS; base += THREADS) {
        let position = base + thread;
        if u32(ids(min(position, TOKENS - 1u))) == sequence && position < TOKENS {
            found = vec3(min(found.x, position), position + 1u, found.z + 1u);
        }
    }
    return vec3(group_min(found.x), group_max(found.y), group_sum(found.z));
}

// The teams of the first sequence also see to the tokens that belong to none.
fn clear_padding() {
    for (var item = thread % LANES; item < TOKENS * EACH; item += LANES) {
        if u32(ids(item / EACH)) >= SEQUENCES && is_live {
            emit(item / EACH * all_rows() + first_row + item % EACH, 0.0);
        }
    }
}

fn run(group: u32) {
    let groups_each = div_ceil(all_rows(), TEAMS * EACH);
    let row = (group % groups_each * TEAMS + thread / LANES) * EACH;
    sequence = group / groups_each;
    first_row = min(row, all_rows() - EACH);
    is_live = row < all_rows();
    @unroll for (var i = 0u; i < EACH * QUADS; i++) {
        let start_row = sequence * all_rows() + first_row + i / QUADS;
        state[i / QUADS][i % QUADS] = start_quad(start_row, own_column(i % QUADS));
    }

    let span = own_tokens();
    var left = span.z;
    for (var snapshot = left + 1u; snapshot < SNAPSHOTS; snapshot++) {
        store_state(snapshot);
    }
    var in_flight: array<Token, AHEAD>;
    @unroll for (var i = 0u; i < AHEAD; i++) {
        in_flight[i] = fetch(min(span.x + i, TOKENS - 1u));
    }
    for (var base = span.x; base < span.y; base += AHEAD) {
        @unroll for (var i = 0u; i < AHEAD; i++) {
            let is_own = base + i < span.y && in_flight[i].id == sequence;
            if SNAPSHOTS > 1u && is_own && left < SNAPSHOTS {
                store_state(left);
            }
            left -= u32(is_own);
            take(in_flight[i], is_own);
            in_flight[i] = fetch(min(base + i + AHEAD, TOKENS - 1u));
        }
    }
    store_state(0u);
    if PACKED && sequence == 0u {
        clear_padding();
    }
}
