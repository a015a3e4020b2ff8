// One step of one unit of an LSTM or a GRU, whose gates lie LEN elements apart.

@requires const GATES, LEN: u32;
@requires fn start, inputs, bias(index: u32) -> f32;
@requires fn states_store(index: u32, value: f32);

const IS_LSTM = GATES == 4u;
const STATES = GATES - 2u;

// The element of each gate, from the first one's. A GRU repeats its last.
fn gates_from(first: u32) -> vec4<u32> {
    return first + min(vec4(0u, 1u, 2u, 3u), vec4(GATES - 1u)) * LEN;
}

// The hidden state and the cell. A GRU has only the first.
fn start_of(sequence: u32, unit: u32) -> vec2<f32> {
    let first = sequence * STATES * LEN + unit;
    return vec2(start(first), start(first + (STATES - 1u) * LEN));
}

// The input's share of the gates. Rows count the sequences of all steps.
fn inputs_of(row: u32, unit: u32) -> vec4<f32> {
    let at = gates_from(row * GATES * LEN + unit);
    return vec4(inputs(at.x), inputs(at.y), inputs(at.z), inputs(at.w));
}

fn biases_of(unit: u32) -> vec4<f32> {
    let at = gates_from(unit);
    return vec4(bias(at.x), bias(at.y), bias(at.z), bias(at.w));
}

// Stores and returns the next state, from the two shares of the gates.
fn advance(row: u32, unit: u32, old: vec2<f32>, of_input: vec4<f32>, of_hidden: vec4<f32>) -> vec2<f32> {
    let gates = of_input + of_hidden;
    var next: vec2<f32>;
    if IS_LSTM {
        next.y = sigmoid(gates.y) * old.y + sigmoid(gates.x) * stable_tanh(gates.z);
        next.x = sigmoid(gates.w) * stable_tanh(next.y);
        states_store((row * STATES + 1u) * LEN + unit, next.y);
    } else {
        let fresh = stable_tanh(of_input.z + sigmoid(gates.x) * of_hidden.z);
        next.x = fresh + sigmoid(gates.y) * (old.x - fresh);
    }
    states_store(row * STATES * LEN + unit, next.x);
    return next;
}
