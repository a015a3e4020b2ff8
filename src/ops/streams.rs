//! Hyper-connections, which keep several residual streams and mix them in each layer.

use super::parts::require_nonnegative;
use crate::dtype::DType;
use crate::graph::{Tensor, require};

impl Tensor<'_> {
    /// Makes matrices of logits `(..., sources, destinations)` nearly doubly stochastic.
    ///
    /// It starts from the softmax of each row, plus `eps`. It divides the columns by `eps` plus
    /// their sums, and then `iterations - 1` times first the rows and then the columns.
    #[track_caller]
    pub fn sinkhorn(self, iterations: usize, eps: f32) -> Self {
        self.graph().composite("sinkhorn", || {
            require!((1..=1000).contains(&iterations), "{iterations} iterations are not 1 to 1000");
            require_nonnegative("eps", eps)?;
            let axes = [-2, -1].into_iter().cycle().take(2 * iterations - 1);
            Ok(axes.fold(self.softmax() + eps, |matrix, axis| matrix / (matrix.sum(axis) + eps)))
        })
    }

    /// Mixes streams `(..., S, D)` by `mixing (..., S, R)` into `(..., R, D)`: stream `r` is the
    /// sum over `s` of `mixing[s, r]` times stream `s`.
    ///
    /// It equals `mixing.transpose(-1, -2).matmul(self)`, but is elementwise work, which suits a
    /// few streams.
    #[track_caller]
    pub fn mix_streams(self, mixing: Self) -> Self {
        self.graph().composite("mix_streams", || {
            let (streams, matrix) = (self.checked_shape()?, mixing.checked_shape()?);
            require!(
                matches!((&streams[..], &matrix[..]), ([.., a, _], [.., b, _]) if a == b),
                "{streams} and the mixing {matrix} do not fit (..., S, D) and (..., S, R)"
            );
            Ok((self.unsqueeze(-2).to(DType::F32) * mixing.unsqueeze(-1)).sum_away(-3))
        })
    }
}
