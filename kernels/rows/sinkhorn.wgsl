// Sinkhorn's iteration. Each thread keeps one HEIGHT × WIDTH matrix in registers throughout.

@requires const HEIGHT, WIDTH: u32;
@requires fn x(index: u32) -> f32;
@requires fn emit(index: u32, r0: f32);

@varying override MATRICES: u32;
override DIVISIONS: u32;
override EPS: f32;

const SIZE = HEIGHT * WIDTH;

var<private> matrix: array<f32, SIZE>;

// The softmax of each row, plus EPS. A row that is all -inf has weights of 0.
fn start() {
    @unroll for (var row = 0u; row < SIZE; row += WIDTH) {
        var largest = -FLOAT_MAX;
        @unroll for (var i = 0u; i < WIDTH; i++) {
            largest = max(largest, matrix[row + i]);
        }
        var total = 0.0;
        @unroll for (var i = 0u; i < WIDTH; i++) {
            matrix[row + i] = exp(matrix[row + i] - largest);
            total += matrix[row + i];
        }
        @unroll for (var i = 0u; i < WIDTH; i++) {
            matrix[row + i] = matrix[row + i] * softmax_factor(total) + EPS;
        }
    }
}

// Divides each of `lines` rows or columns by EPS plus its sum.
fn divide(lines: u32, line_step: u32, step: u32) {
    @unroll for (var line = 0u; line < lines; line++) {
        var total = 0.0;
        @unroll for (var i = 0u; i < SIZE / lines; i++) {
            total += matrix[line * line_step + i * step];
        }
        @unroll for (var i = 0u; i < SIZE / lines; i++) {
            matrix[line * line_step + i * step] /= total + EPS;
        }
    }
}

fn run(group: u32) {
    let number = group * THREADS + thread;
    if number >= MATRICES {
        return;
    }
    @unroll for (var i = 0u; i < SIZE; i++) {
        matrix[i] = x(number * SIZE + i);
    }
    start();
    for (var done = 0u; done < DIVISIONS; done += 2u) {
        divide(WIDTH, 1u, WIDTH);
        if done + 1u < DIVISIONS {
            divide(HEIGHT, WIDTH, 1u);
        }
    }
    @unroll for (var i = 0u; i < SIZE; i++) {
        emit(number * SIZE + i, matrix[i]);
    }
}
