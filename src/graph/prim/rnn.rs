//! The steps of an LSTM or a GRU.

use serde::{Deserialize, Serialize};

use super::cut::{Cut, Cutter};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::DType;
use crate::graph::grad::Backward;
use crate::graph::ir::Role;
use crate::graph::{Checked, Tensor, require};

/// The backward pass has a few nodes for each step.
const MAX_DIFFERENTIATED_STEPS: usize = 1 << 16;

/// Runs a cell with `G` gates and `S` vectors of state over `T` steps.
///
/// `X (T, B, G * H)` is the input's share of the gates. The hidden state's share is its product
/// with `Weight (G * H, H)`, plus the optional `HiddenBias (G * H)`. The state begins as
/// `Start (B, S, H)`, and the result `(T, B, S, H)` is the state after each step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Rnn {
    /// The gates are input, forget, cell and output. The state is the hidden state and the cell.
    Lstm,
    /// The gates are reset, update and new. The state is the hidden state.
    Gru,
}

impl Rnn {
    pub fn gates(self) -> usize {
        match self {
            Self::Lstm => 4,
            Self::Gru => 3,
        }
    }

    pub fn states(self) -> usize {
        match self {
            Self::Lstm => 2,
            Self::Gru => 1,
        }
    }
}

impl Primitive for Rnn {
    fn name(&self) -> &'static str {
        "rnn"
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        let [steps, batch, width] = operands.extents(Role::X, Kind::Floats)?;
        let (gates, len) = (self.gates(), width / self.gates());
        require!(width == gates * len, "rows of {width} are not {gates} gates");
        operands.shaped(Role::Weight, Kind::Encoded, &[width, len])?;
        operands.shaped(Role::Start, Kind::Floats, &[batch, self.states(), len])?;
        operands.optional(Role::HiddenBias, Kind::Floats, &[width])?;
        gives(DType::F32, [steps, batch, self.states(), len])
    }

    /// Between sequences. Lowering takes the steps in as many parts as it needs.
    fn cuts(&self, _: Cutter<'_>) -> Vec<Cut> {
        vec![Cut::along([(Role::X, 1), (Role::Destination, 1), (Role::Start, 0)])]
    }

    fn fusion(&self) -> Fusion {
        Fusion::None
    }

    /// Backpropagation through time, in ordinary ops. The gates of all steps are computed again at
    /// once, which leaves each step one product and a little elementwise work.
    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        let (g, states) = (step.graph(), step.output(0));
        let steps = states.extent(0);
        require!(
            steps <= MAX_DIFFERENTIATED_STEPS,
            "{steps} steps are more than the {MAX_DIFFERENTIATED_STEPS} that can be differentiated"
        );
        let start = step.input(Role::Start).to(DType::F32).unsqueeze(0);
        let before = g.concat(&[start, states], 0).slice(0, ..steps);
        let (hidden, weight) = (before.slice(2, ..1).squeeze(2), step.input(Role::Weight));
        let mut products = hidden.linear(weight);
        if step.node.has(Role::HiddenBias) {
            products = products + step.input(Role::HiddenBias);
        }
        let pass = Pass {
            inputs: step.input(Role::X).to(DType::F32),
            products,
            before,
            states,
            dy: step.dy(),
            transposed: weight.to(DType::F32).transpose(0, 1).contiguous(),
        };
        let [d_inputs, d_products, d_start] = match self {
            Self::Lstm => pass.through_lstm(),
            Self::Gru => pass.through_gru(),
        };
        let d_products = d_products.flatten(0, 1);
        step.give(Role::X, |_| Ok(d_inputs))?;
        step.give(Role::Start, |_| Ok(d_start))?;
        step.give(Role::HiddenBias, |_| Ok(d_products.sum(0).squeeze(0)))?;
        step.give(Role::Weight, |_| Ok(d_products.transpose(0, 1).matmul(hidden.flatten(0, 1))))
    }
}

/// What the backward pass knows of all steps.
struct Pass<'g> {
    /// The two shares of the gates, `(T, B, G * H)`.
    inputs: Tensor<'g>,
    products: Tensor<'g>,
    /// The state before and after each step, and the latter's gradient, `(T, B, S, H)`.
    before: Tensor<'g>,
    states: Tensor<'g>,
    dy: Tensor<'g>,
    /// The weight, `(H, G * H)`.
    transposed: Tensor<'g>,
}

/// One step of a tensor `(T, ...)`.
fn at(x: Tensor<'_>, step: usize) -> Tensor<'_> {
    x.slice(0, step..=step).squeeze(0)
}

/// Both methods give the gradients of the inputs, of the products and of the start.
impl<'g> Pass<'g> {
    fn through_lstm(&self) -> [Tensor<'g>; 3] {
        let g = self.dy.graph();
        let [input, forget, new, output] = (self.inputs + self.products).unsqueeze(2).chunk(-1);
        let [input, forget, output] = [input, forget, output].map(Tensor::sigmoid);
        let (new, squashed) = (new.tanh(), self.states.slice(2, 1..).tanh());
        // Of the cell by the first three gates, and of the hidden state by the last.
        let slopes = [
            new * input * (1.0 - input),
            self.before.slice(2, 1..) * forget * (1.0 - forget),
            input * (1.0 - new * new),
            squashed * output * (1.0 - output),
        ];
        let (slopes, by_cell) = (g.concat(&slopes, 2), output * (1.0 - squashed * squashed));
        let is_output = g.constant(&[0.0_f32, 0.0, 0.0, 1.0], [4, 1]);

        let zero = g.constant(&[0.0_f32], []);
        let (mut d_hidden, mut d_cell, mut d_gates) = (zero, zero, Vec::new());
        for step in (0..self.dy.extent(0)).rev() {
            let [own_hidden, own_cell] = at(self.dy, step).chunk(1);
            d_hidden = d_hidden + own_hidden;
            d_cell = d_cell + own_cell + d_hidden * at(by_cell, step);
            let gates = (is_output.select(d_hidden, d_cell) * at(slopes, step)).flatten(1, 2);
            (d_hidden, d_cell) =
                (gates.linear(self.transposed).unsqueeze(1), d_cell * at(forget, step));
            d_gates.push(gates);
        }
        d_gates.reverse();
        let d_gates = g.stack(&d_gates, 0);
        [d_gates, d_gates, g.concat(&[d_hidden, d_cell], 1)]
    }

    fn through_gru(&self) -> [Tensor<'g>; 3] {
        let g = self.dy.graph();
        let ([x_reset, x_update, x_new], [h_reset, h_update, h_new]) =
            (self.inputs.unsqueeze(2).chunk(-1), self.products.unsqueeze(2).chunk(-1));
        let (reset, update) = ((x_reset + h_reset).sigmoid(), (x_update + h_update).sigmoid());
        let new = (x_new + reset * h_new).tanh();
        // The slopes of the hidden state by each gate.
        let by_new = (1.0 - update) * (1.0 - new * new);
        let by_reset = by_new * h_new * reset * (1.0 - reset);
        let by_update = (self.before - new) * update * (1.0 - update);
        let [by_inputs, by_products] =
            [by_new, by_new * reset].map(|last| g.concat(&[by_reset, by_update, last], 2));

        let (mut d_hidden, mut d_states) = (g.constant(&[0.0_f32], []), Vec::new());
        for step in (0..self.dy.extent(0)).rev() {
            let total = d_hidden + at(self.dy, step);
            let gates = (total * at(by_products, step)).flatten(1, 2);
            d_hidden = gates.linear(self.transposed).unsqueeze(1) + total * at(update, step);
            d_states.push(total);
        }
        d_states.reverse();
        let d_states = g.stack(&d_states, 0);
        let [d_inputs, d_products] =
            [by_inputs, by_products].map(|it| (d_states * it).flatten(2, 3));
        [d_inputs, d_products, d_hidden]
    }
}

impl Tensor<'_> {
    /// [`Rnn`], with this tensor as `X`.
    pub(crate) fn rnn(self, cell: Rnn, weight: Self, bias: Option<Self>, start: Self) -> Self {
        let mut inputs = vec![(Role::X, self), (Role::Weight, weight), (Role::Start, start)];
        inputs.extend(bias.map(|bias| (Role::HiddenBias, bias)));
        self.graph.build("rnn", |at| self.graph.add(cell, self.graph.operands(&inputs)?, at))
    }
}
