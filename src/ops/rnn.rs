//! The LSTM and the GRU.

use super::parts::require_shape;
use crate::graph::{Checked, Tensor, require};

/// Each unrolled step is a few nodes of the graph.
const MAX_UNROLLED_STEPS: usize = 1 << 16;

impl Tensor<'_> {
    /// One layer and direction of PyTorch's `LSTM` on `(T, B, I)`. Gives every hidden state
    /// `(T, B, H)`, then the last hidden state and the last cell, both `(B, H)`.
    ///
    /// `input_weight (4 * H, I)`, `hidden_weight (4 * H, H)` and `bias (4 * H)`, the sum of
    /// PyTorch's two, hold the gates in the order input, forget, cell, output. `initial` is the
    /// hidden state and the cell to start from, instead of zeros.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let [w_ih, w_hh] = [[256, 40], [256, 64]].map(|shape| g.full(shape, 0.0));
    /// let (states, last, cell) = g.full([100, 2, 40], 0.0).lstm(w_ih, w_hh, None, None);
    /// assert_eq!(states.shape()[..], [100, 2, 64]);
    /// ```
    #[track_caller]
    pub fn lstm(
        self,
        input_weight: Self,
        hidden_weight: Self,
        bias: Option<Self>,
        initial: Option<(Self, Self)>,
    ) -> (Self, Self, Self) {
        self.graph().composite("lstm", || {
            let (inputs, zeros) = self.input_gates(4, input_weight, hidden_weight, bias)?;
            let (mut hidden, mut cell) = initial.unwrap_or((zeros, zeros));
            require_shape(hidden, "the hidden state", &zeros.shape())?;
            require_shape(cell, "the cell", &zeros.shape())?;

            let is_hidden = self.graph().arange(2).reshape([2, 1, 1]);
            let pair = [&[2], &zeros.shape()[..]].concat();
            let history = inputs.unrolled(|input_gates| {
                let gates = hidden.linear(hidden_weight) + input_gates;
                // One dispatch makes the cell and the hidden state, as the halves of its result.
                let [input, forget, new, output] =
                    gates.chunk(-1).map(|gate| gate.broadcast_to(&pair[..]));
                let next = forget.sigmoid() * cell + input.sigmoid() * new.tanh();
                let both = is_hidden.select(output.sigmoid() * next.tanh(), next);
                [cell, hidden] = both.chunk(0).map(|half| half.squeeze(0));
                hidden
            })?;
            Ok((history, hidden, cell))
        })
    }

    /// One layer and direction of PyTorch's `GRU` on `(T, B, I)`. Gives every hidden state
    /// `(T, B, H)`, then the last one, `(B, H)`.
    ///
    /// `input_weight (3 * H, I)` and `hidden_weight (3 * H, H)` hold the gates in the order reset,
    /// update, new. `biases` are the input's and the hidden state's, both `(3 * H)`. `initial` is
    /// the hidden state to start from, instead of zeros.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let [w_ih, w_hh] = [[192, 40], [192, 64]].map(|shape| g.full(shape, 0.0));
    /// let (states, last) = g.full([100, 2, 40], 0.0).gru(w_ih, w_hh, None, None);
    /// assert_eq!(last.shape()[..], [2, 64]);
    /// ```
    #[track_caller]
    pub fn gru(
        self,
        input_weight: Self,
        hidden_weight: Self,
        biases: Option<(Self, Self)>,
        initial: Option<Self>,
    ) -> (Self, Self) {
        self.graph().composite("gru", || {
            let (input_bias, hidden_bias) = biases.unzip();
            let (inputs, zeros) = self.input_gates(3, input_weight, hidden_weight, input_bias)?;
            let mut hidden = initial.unwrap_or(zeros);
            require_shape(hidden, "the hidden state", &zeros.shape())?;
            if let Some(bias) = hidden_bias {
                require_shape(bias, "the hidden bias", &[inputs.extent(2)])?;
            }

            let history = inputs.unrolled(|input_gates| {
                let gates = hidden.linear(hidden_weight);
                let [reset, update, new] = hidden_bias.map_or(gates, |it| gates + it).chunk(-1);
                let [x_reset, x_update, x_new] = input_gates.chunk(-1);
                let new = (x_new + (x_reset + reset).sigmoid() * new).tanh();
                hidden = new + (x_update + update).sigmoid() * (hidden - new);
                hidden
            })?;
            Ok((history, hidden))
        })
    }

    /// The input's share of all `count` gates, `(T, B, count * H)`, and a state of zeros `(B, H)`.
    fn input_gates(
        self,
        count: usize,
        input_weight: Self,
        hidden_weight: Self,
        bias: Option<Self>,
    ) -> Checked<(Self, Self)> {
        let [_, batch, width] = self.dims("the input")?;
        let [_, len] = hidden_weight.dims("the hidden weight")?;
        require_shape(hidden_weight, "the hidden weight", &[count * len, len])?;
        require_shape(input_weight, "the input weight", &[count * len, width])?;
        let mut gates = self.linear(input_weight);
        if let Some(bias) = bias {
            require_shape(bias, "the bias", &[count * len])?;
            gates = gates + bias;
        }
        Ok((gates, self.graph().constant(&[0.0_f32], []).broadcast_to([batch, len])))
    }

    /// Calls `step` on each entry of the first axis, and stacks the results.
    fn unrolled(self, mut step: impl FnMut(Self) -> Self) -> Checked<Self> {
        let steps = self.extent(0);
        require!(steps <= MAX_UNROLLED_STEPS, "{steps} steps are more than {MAX_UNROLLED_STEPS}");
        let results: Vec<_> =
            (0..steps).map(|at| step(self.slice(0, at..=at).squeeze(0))).collect();
        Ok(self.graph().stack(&results, 0))
    }
}
