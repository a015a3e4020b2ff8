//! The LSTM and the GRU.

use super::parts::require_shape;
use crate::dtype::DType;
use crate::graph::prim::Rnn;
use crate::graph::{Checked, Tensor};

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
            let (inputs, zeros) = self.input_gates(Rnn::Lstm, input_weight, hidden_weight, bias)?;
            let (hidden, cell) = initial.unwrap_or((zeros, zeros));
            require_shape(hidden, "the hidden state", &zeros.shape())?;
            require_shape(cell, "the cell", &zeros.shape())?;
            let start = match initial {
                Some(_) => self.graph().stack(&[hidden, cell].map(|it| it.to(DType::F32)), 1),
                None => zeros.unsqueeze(1).broadcast_to([zeros.extent(0), 2, zeros.extent(1)]),
            };
            let (states, last) = inputs.all_and_last(Rnn::Lstm, hidden_weight, None, start);
            let [hidden, cell] = last.chunk(1).map(|it| it.squeeze(1));
            Ok((states, hidden, cell))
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
            let (inputs, zeros) =
                self.input_gates(Rnn::Gru, input_weight, hidden_weight, input_bias)?;
            let hidden = initial.unwrap_or(zeros);
            require_shape(hidden, "the hidden state", &zeros.shape())?;
            if let Some(bias) = hidden_bias {
                require_shape(bias, "the hidden bias", &[inputs.extent(2)])?;
            }
            let start = hidden.floating().unsqueeze(1);
            let (states, last) = inputs.all_and_last(Rnn::Gru, hidden_weight, hidden_bias, start);
            Ok((states, last.squeeze(1)))
        })
    }

    /// The input's share of the `G` gates, `(T, B, G * H)`, and a state of zeros `(B, H)`.
    fn input_gates(
        self,
        cell: Rnn,
        input_weight: Self,
        hidden_weight: Self,
        bias: Option<Self>,
    ) -> Checked<(Self, Self)> {
        let (count, [_, batch, width]) = (cell.gates(), self.dims("the input")?);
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

    /// Runs the steps of these input gates. Gives every hidden state, and the last state
    /// `(B, S, H)`.
    fn all_and_last(
        self,
        cell: Rnn,
        weight: Self,
        bias: Option<Self>,
        start: Self,
    ) -> (Self, Self) {
        let states = self.rnn(cell, weight, bias, start);
        let last = self.extent(0).checked_sub(1).map(|last| states.slice(0, last..).squeeze(0));
        (states.slice(2, ..1).squeeze(2), last.unwrap_or(start).to(DType::F32))
    }
}
