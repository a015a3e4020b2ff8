//! The LSTM and the GRU.

use rayon::slice::ParallelSliceMut;

use super::memory::zeroed;
use super::parallel;
use super::view::View;
use crate::error::Result;
use crate::graph::prim::Rnn;

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + libm::expf(-x))
}

/// The sum is in `f64`, in lanes that the compiler can keep in vectors.
fn dot(a: &[f32], b: &[f32]) -> f64 {
    let mut sums = [0.0; 8];
    for (a, b) in a.chunks(8).zip(b.chunks(8)) {
        sums.iter_mut()
            .zip(a)
            .zip(b)
            .for_each(|((sum, a), b)| *sum += f64::from(*a) * f64::from(*b));
    }
    sums.iter().sum()
}

pub(super) fn rnn(
    cell: Rnn,
    [x, weight, start]: [&View<'_>; 3],
    bias: Option<View<'_>>,
    out: &mut [f32],
) -> Result<()> {
    let ([_, batch, width], [_, len]) = (x.shape.last_axes(), weight.shape.last_axes());
    let state_len = cell.states() * len;
    let (mut matrix, mut biases) = (zeroed(width * len)?, zeroed(width)?);
    let (mut first, mut products) = (zeroed(batch * state_len)?, zeroed(batch * width)?);
    let mut inputs = zeroed(width)?;
    weight.read(0, &mut matrix);
    start.read(0, &mut first);
    bias.inspect(|bias| bias.read(0, &mut biases));

    let mut before: &[f32] = &first;
    for (step, after) in out.chunks_mut(batch * state_len).enumerate() {
        let tasks = products.par_chunks_mut(1);
        parallel::for_each(tasks, len / 8, 0, |index, product: &mut [f32], _: &mut [f32]| {
            let (hidden, row) = (&before[index / width * state_len..][..len], index % width);
            product[0] = (dot(hidden, &matrix[row * len..][..len]) + f64::from(biases[row])) as f32;
            Ok(())
        })?;
        for (sequence, new) in after.chunks_mut(state_len).enumerate() {
            x.read_row(step * batch + sequence, &mut inputs);
            let (old, products) = (&before[sequence * state_len..], &products[sequence * width..]);
            for unit in 0..len {
                let gate = |gate: usize| inputs[gate * len + unit] + products[gate * len + unit];
                match cell {
                    Rnn::Lstm => {
                        let kept = sigmoid(gate(1)) * old[len + unit];
                        new[len + unit] = kept + sigmoid(gate(0)) * libm::tanhf(gate(2));
                        new[unit] = sigmoid(gate(3)) * libm::tanhf(new[len + unit]);
                    }
                    Rnn::Gru => {
                        let reset = sigmoid(gate(0)) * products[2 * len + unit];
                        let fresh = libm::tanhf(inputs[2 * len + unit] + reset);
                        new[unit] = fresh + sigmoid(gate(1)) * (old[unit] - fresh);
                    }
                }
            }
        }
        before = after;
    }
    Ok(())
}
