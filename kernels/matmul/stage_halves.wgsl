// Rounds activations to f16 for the cooperative matrices, after an optional RMS norm with a gain.
// Each row is scaled by a power of two into f16's range, and its factor undoes that.

@uses matmul/staged_order, rows/rows;
@requires const HALVES_BINDING, FACTORS_BINDING, HELD: u32;
@requires fn x_quad, gain_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn team_max, team_sum(value: f32) -> f32;

override NORM: bool;
override EPS: f32;
@varying override PITCH: u32; // elements in a staged row, padded with zeros

@group(0) @binding(HALVES_BINDING) var<storage, read_write> halves: array<u32>;
@group(0) @binding(FACTORS_BINDING) var<storage, read_write> factors: array<f32>;

fn process(row: u32, first: u32) {
    // A thread's part of the row stays in registers, as far as it is no longer than HELD quads.
    var held: array<vec4<f32>, HELD>;
    var squares = vec4(0.0);
    var largest = vec4(0.0);
    @unroll for (var i = 0u; i < HELD; i++) {
        let values = x_quad(row, first + i * STRIDE);
        held[i] = values * gain_quad(row, first + i * STRIDE);
        squares += values * values;
        largest = max(largest, abs(held[i]));
    }
    for (var column = first + HELD * STRIDE; column < LEN; column += STRIDE) {
        let values = x_quad(row, column);
        squares += values * values;
        largest = max(largest, abs(values * gain_quad(row, column)));
    }

    let scale = half_range_factor(team_max(max4(largest)));
    var factor = 1.0 / scale;
    if NORM {
        factor *= inverseSqrt(team_sum(sum4(squares)) / float_of(LEN) + EPS);
    }
    if !is_live {
        return;
    }
    if first == 0u {
        factors[row] = factor;
    }
    @unroll for (var i = 0u; i < HELD; i++) {
        store_halves(row, first + i * STRIDE, held[i] * scale);
    }
    for (var column = first + HELD * STRIDE; column < PITCH; column += STRIDE) {
        store_halves(row, column, x_quad(row, column) * gain_quad(row, column) * scale);
    }
}

fn store_halves(row: u32, column: u32, values: vec4<f32>) {
    if column >= PITCH {
        return;
    }
    let ordered = reordered(values);
    let places = staged_words(column);
    halves[row * PITCH / 2u + places.x] = pack2x16float(ordered.xy);
    halves[row * PITCH / 2u + places.y] = pack2x16float(ordered.zw);
}
