//! The long short-term memory.

use super::parts::require_shape;
use crate::graph::{Tensor, require};

/// Each step is a few nodes of the graph.
const MAX_STEPS: usize = 1 << 16;

impl Tensor<'_> {
    /// One layer and direction of PyTorch's `LSTM` on `(T, B, I)`. Gives every hidden state
    /// `(T, B, H)`, then the last hidden state and the last cell, both `(B, H)`.
    ///
    /// `input_weight (4 * H, I)`, `hidden_weight (4 * H, H)` and `bias (4 * H)`, the sum of
    /// PyTorch's two, hold the gates in the order input, forget, cell, output. `initial` is the
    /// hidden state and the cell to start from, instead of zeros.
    ///
    /// The steps are unrolled, with two dependent dispatches each. Feed a long sequence in chunks.
    #[track_caller]
    pub fn lstm(
        self,
        input_weight: Self,
        hidden_weight: Self,
        bias: Option<Self>,
        initial: Option<(Self, Self)>,
    ) -> (Self, Self, Self) {
        self.graph().composite("lstm", || {
            let (g, [steps, batch, width]) = (self.graph(), self.dims("the input")?);
            let [_, len] = hidden_weight.dims("the hidden weight")?;
            require_shape(hidden_weight, "the hidden weight", &[4 * len, len])?;
            require_shape(input_weight, "the input weight", &[4 * len, width])?;
            require!(steps <= MAX_STEPS, "{steps} steps are more than {MAX_STEPS}");
            let mut inputs = self.linear(input_weight);
            if let Some(bias) = bias {
                require_shape(bias, "the bias", &[4 * len])?;
                inputs = inputs + bias;
            }
            let zeros = g.constant(&[0.0_f32], []).broadcast_to([batch, len]);
            let (mut hidden, mut cell) = initial.unwrap_or((zeros, zeros));
            require_shape(hidden, "the hidden state", &[batch, len])?;
            require_shape(cell, "the cell", &[batch, len])?;

            let is_hidden = g.arange(2).reshape([2, 1, 1]);
            let mut history = Vec::new();
            for step in 0..steps {
                let gates = hidden.linear(hidden_weight) + inputs.slice(0, step..=step);
                // One dispatch makes the cell and the hidden state, as the halves of its result.
                let [input, forget, new, output] =
                    gates.chunk(-1).map(|gate| gate.broadcast_to([2, batch, len]));
                let next = forget.sigmoid() * cell + input.sigmoid() * new.tanh();
                let both = is_hidden.select(output.sigmoid() * next.tanh(), next);
                [cell, hidden] = both.chunk(0).map(|half| half.reshape([batch, len]));
                history.push(hidden.unsqueeze(0));
            }
            Ok((g.concat(&history, 0), hidden, cell))
        })
    }
}
