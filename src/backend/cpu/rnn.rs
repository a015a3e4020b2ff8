//! The LSTM and the GRU.

use super::memory::zeroed;
use super::view::View;
use super::{Call, matmul};
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::ir::{Operand, Role};
use crate::graph::layout::Layout;
use crate::graph::prim::Rnn;
use crate::options::Precision;

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + libm::expf(-x))
}

pub(super) fn rnn(call: &Call<'_>, cell: Rnn, precision: Precision, out: &mut [f32]) -> Result<()> {
    let x = call.view(Role::X);
    let [_, batch, width] = x.shape.last_axes();
    let len = width / cell.gates();
    let state_len = cell.states() * len;
    let (mut start, mut products) = (zeroed(batch * state_len)?, zeroed(batch * width)?);
    let (mut inputs, mut biases) = (zeroed(width)?, zeroed(width)?);
    call.view(Role::Start).read(0, &mut start);
    call.optional(Role::HiddenBias).inspect(|bias| bias.read(0, &mut biases));
    // The hidden states among the states of one step.
    let layout = Layout::from_axes([(batch, state_len), (len, 1)], 0);
    let hidden = Operand { dtype: DType::F32, layout, value: call.node[Role::Start].value };

    let mut before: &[f32] = &start;
    for (step, after) in out.chunks_mut(batch * state_len).enumerate() {
        let hidden = View::new(&hidden, bytemuck::cast_slice(before));
        matmul::product(hidden, call.view(Role::Weight), None, precision, &mut products)?;
        let states = before.chunks(state_len).zip(after.chunks_mut(state_len));
        for (sequence, ((old, new), products)) in states.zip(products.chunks_mut(width)).enumerate()
        {
            x.read_row(step * batch + sequence, &mut inputs);
            products.iter_mut().zip(&biases).for_each(|(product, bias)| *product += bias);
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
