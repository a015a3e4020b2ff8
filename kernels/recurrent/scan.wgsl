// The linear recurrence S = S diag(decay) + (S a) bᵀ + v kᵀ, whose result is S q.
//
// The rows of a state never meet. So a team of LANES threads keeps EACH rows of one head in
// registers from the first token to the last, and only a row's dot products cross its lanes.
//
// Each token waits for the one before, so none may wait for memory too. The operands of BLOCK tokens
// pass through shared memory while those of the next block are in flight, and the block's results
// leave together.

@uses recurrent/scan_vectors;
@requires const LANES, QUADS, EACH, BLOCK, CREW, VECTORS: u32;
@requires const SAVES_REGISTERS: bool;
@requires alias Args;
@requires fn start_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn values(index: u32) -> f32;
@requires fn ids(index: u32) -> i32;
@requires fn fetch_args(index: u32) -> Args;
@requires fn lanes_sum(value: vec4<f32>) -> vec4<f32>;
@requires fn finish(args: Args, r0: f32);
@requires fn states_store(index: u32, value: f32);
@requires fn states_store_4(index: u32, values: vec4<f32>);
@requires fn group_min, group_max, group_sum(value: u32) -> u32;
@requires fn uniform_value(value: vec3<u32>) -> vec3<u32>;
@requires fn emit(index: u32, r0: f32);

@varying override SEQUENCES: u32;
@varying override TOKENS: u32;
override HEADS: u32;
override KEY_LEN: u32;
override VALUE_LEN: u32;
@varying override SNAPSHOTS: u32;
override PACKED: bool; // whether the sequences share the tokens, as `ids` says
override READS_FIRST: bool;

const GROUP_ROWS = THREADS / LANES * EACH;
// An item is one row of one of a block's tokens. A thread loads the values of ITEMS of them, and
// stores their results.
const ITEMS = (BLOCK * GROUP_ROWS + THREADS - 1u) / THREADS;
// The tokens between two checks for the end.
const BURST = select(min(BLOCK, 4u), 1u, SAVES_REGISTERS);

var<workgroup> block_values: array<f32, ITEMS * THREADS>;
var<workgroup> block_results: array<f32, ITEMS * THREADS>;
var<workgroup> block_ids: array<u32, BLOCK>;

var<private> sequence: u32;
var<private> group_row: u32; // the workgroup's first, among those of all the sequence's heads
var<private> first_row: u32; // the team's
// Crews past the last row repeat the last crew, to keep the barriers uniform, and store nothing.
var<private> is_live: bool;
var<private> state: array<Part, EACH>;
var<private> last_position: u32;
var<private> tokens_left: u32;
var<private> values_in_flight: array<f32, ITEMS>;
var<private> id_in_flight: u32;

fn all_rows() -> u32 {
    return HEADS * VALUE_LEN;
}

// Among the tokens of all sequences. Positions past the sequence's end repeat its last.
fn token_at(position: u32) -> u32 {
    return select(sequence * TOKENS, 0u, PACKED) + min(position, last_position);
}

// In the values and the results.
fn item_index(base: u32, item: u32) -> u32 {
    return token_at(base + item / GROUP_ROWS) * all_rows() + min(group_row + item % GROUP_ROWS, all_rows() - 1u);
}

fn request(base: u32) {
    @unroll for (var i = 0u; i < VECTOR_LOADS; i++) {
        request_vectors(i, token_at(base + loaded_token(i)) * HEADS + first_row / VALUE_LEN);
    }
    @unroll for (var i = 0u; i < ITEMS; i++) {
        values_in_flight[i] = values(item_index(base, i * THREADS + thread));
    }
    id_in_flight = select(sequence, u32(ids(min(base + thread % BLOCK, last_position))), PACKED);
}

fn commit(base: u32) {
    commit_vectors();
    @unroll for (var i = 0u; i < ITEMS; i++) {
        block_values[i * THREADS + thread] = values_in_flight[i];
    }
    if thread < BLOCK {
        block_ids[thread] = select(NOWHERE, id_in_flight, base + thread <= last_position);
    }
}

// The dot product of each of the team's rows with a vector.
fn dots(vector: Part) -> vec4<f32> {
    var sums = vec4(0.0);
    @unroll for (var i = 0u; i < EACH * QUADS; i++) {
        // An infinite value leaves NaN in the padding of its row.
        let is_inside = own_column(i / EACH) + vec4(0u, 1u, 2u, 3u) < vec4(KEY_LEN);
        let part = select(vec4(0.0), state[i % EACH][i / EACH], is_inside | vec4(KEY_LEN == QUADS * LANES * 4u));
        sums[i % EACH] = add_dot(sums[i % EACH], part, vector[i / EACH]);
    }
    return lanes_sum(sums);
}

// A token of another sequence changes nothing. It takes no branch, so that tokens can overlap.
fn take(base: u32, token: u32) {
    let is_own = block_ids[token] == sequence;
    if SNAPSHOTS > 1u && is_own && tokens_left < SNAPSHOTS {
        store_state(tokens_left);
    }
    tokens_left -= u32(is_own);

    let row = token_at(base + token) * HEADS + first_row / VALUE_LEN;
    let first_item = token * GROUP_ROWS + thread / LANES * EACH;
    var results: vec4<f32>;
    var feedback: vec4<f32>;
    if READS_FIRST {
        results = dots(own_part(QUERY, token, row));
    }
    if VECTORS > FEEDBACK_QUERY {
        feedback = dots(own_part(FEEDBACK_QUERY, token, row));
    }
    var keys = own_part(KEYS, token, row);
    var decays = own_part(DECAY, token, row);
    var feedback_keys = own_part(min(FEEDBACK_KEY, VECTORS - 1u), token, row);
    @unroll for (var i = 0u; i < EACH * QUADS; i++) {
        let r = i % EACH;
        let quad = i / EACH;
        // Without a `b` of its own, the feedback is written with the keys.
        let value = block_values[first_item + r];
        let written = select(value, value + feedback[r], VECTORS == FEEDBACK_KEY);
        var next = fma(vec4(written), keys[quad], state[r][quad] * decays[quad]);
        if VECTORS > FEEDBACK_KEY {
            next = fma(vec4(feedback[r]), feedback_keys[quad], next);
        }
        state[r][quad] = select(state[r][quad], next, is_own);
    }
    if !READS_FIRST {
        results = dots(own_part(QUERY, token, row));
    }
    // Lane r keeps the result of row r.
    let pair = select(results.xy, results.zw, thread % EACH >= 2u);
    if thread % LANES < EACH {
        block_results[first_item + thread % EACH] = select(pair.x, pair.y, thread % EACH % 2u == 1u);
    }
}

fn take_block(base: u32) {
    commit(base);
    workgroupBarrier();
    request(base + BLOCK);
    var args: array<Args, ITEMS>;
    var stores: array<bool, ITEMS>;
    @unroll for (var i = 0u; i < ITEMS; i++) {
        let item = i * THREADS + thread;
        let exists = item < BLOCK * GROUP_ROWS && group_row + item % GROUP_ROWS < all_rows();
        args[i] = fetch_args(item_index(base, item));
        stores[i] = exists && block_ids[item / GROUP_ROWS % BLOCK] == sequence;
    }
    for (var first = 0u; first < min(BLOCK, last_position + 1u - base); first += BURST) {
        @unroll for (var i = 0u; i < BURST; i++) {
            take(base, first + i);
        }
    }
    workgroupBarrier();
    @unroll for (var i = 0u; i < ITEMS; i++) {
        if stores[i] {
            finish(args[i], block_results[i * THREADS + thread]);
        }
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
    return uniform_value(vec3(group_min(found.x), group_max(found.y), group_sum(found.z)));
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
    const CREW_ROWS = CREW / LANES * EACH;
    let groups_each = div_ceil(all_rows(), GROUP_ROWS);
    sequence = group / groups_each;
    group_row = group % groups_each * GROUP_ROWS;
    let crew_row = group_row + thread / CREW * CREW_ROWS;
    first_row = min(crew_row, all_rows() - CREW_ROWS) + thread % CREW / LANES * EACH;
    is_live = crew_row < all_rows();
    @unroll for (var i = 0u; i < EACH * QUADS; i++) {
        let start_row = sequence * all_rows() + first_row + i / QUADS;
        state[i / QUADS][i % QUADS] = start_quad(start_row, own_column(i % QUADS));
    }

    let span = own_tokens();
    last_position = max(span.y, 1u) - 1u;
    tokens_left = span.z;
    for (var snapshot = tokens_left + 1u; snapshot < SNAPSHOTS; snapshot++) {
        store_state(snapshot);
    }
    request(span.x);
    for (var base = span.x; base < span.y; base += BLOCK) {
        take_block(base);
    }
    store_state(0u);
    if PACKED && sequence == 0u {
        clear_padding();
    }
}
