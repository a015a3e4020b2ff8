// Many steps of a small LSTM or GRU. A workgroup has one sequence, and each thread one unit. The
// weight is transposed, so that neighbouring threads read neighbouring elements.

@uses recurrent/cell;
@requires const GATES, LEN: u32;
@requires fn weight(index: u32) -> f32;

@varying override STEPS: u32;
@varying override SEQUENCES: u32;

// The loads of so many columns are in flight together.
const BURST = 8u;

// Steps take turns on the two halves, which saves a barrier.
var<workgroup> hidden: array<f32, 2u * LEN>;

fn add_term(sums: vec4<f32>, half: u32, column: u32, unit: u32) -> vec4<f32> {
    let at = gates_from(column * GATES * LEN + unit);
    let weights = vec4(weight(at.x), weight(at.y), weight(at.z), weight(at.w));
    return fma(vec4(hidden[half + column]), weights, sums);
}

fn run(sequence: u32) {
    let unit = min(thread, LEN - 1u);
    let biases = biases_of(unit);
    var state = start_of(sequence, unit);
    for (var step = 0u; step < STEPS; step++) {
        let row = step * SEQUENCES + sequence;
        let half = step % 2u * LEN;
        let of_input = inputs_of(row, unit);
        if thread < LEN {
            hidden[half + unit] = state.x;
        }
        workgroupBarrier();
        var sums = biases;
        for (var base = 0u; base + BURST <= LEN; base += BURST) {
            @unroll for (var i = 0u; i < BURST; i++) {
                sums = add_term(sums, half, base + i, unit);
            }
        }
        @unroll for (var i = 0u; i < LEN % BURST; i++) {
            sums = add_term(sums, half, LEN - LEN % BURST + i, unit);
        }
        if thread < LEN {
            state = advance(row, unit, state, of_input, sums);
        }
    }
}
