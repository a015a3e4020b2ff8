// One step of an LSTM or a GRU, after a product has made the hidden state's share of the gates.

@uses recurrent/cell;
@requires const GATES, LEN: u32;
@requires fn products(index: u32) -> f32;

@varying override SEQUENCES: u32;

fn run(group: u32) {
    let index = group * THREADS + thread;
    let sequence = index / LEN;
    let unit = index % LEN;
    if sequence < SEQUENCES {
        let at = gates_from(sequence * GATES * LEN + unit);
        let of_hidden = vec4(products(at.x), products(at.y), products(at.z), products(at.w));
        advance(sequence, unit, start_of(sequence, unit), inputs_of(sequence, unit), of_hidden + biases_of(unit));
    }
}
