//! Norms over other groups of elements than rows, and what attention adds to a softmax.

use super::parts::require_nonnegative;
use crate::dtype::DType;
use crate::graph::prim::Slopes;
use crate::graph::{Graph, Tensor, require};

impl Tensor<'_> {
    /// `x / max(sqrt(sum(x²)), eps)` along the last axis, as PyTorch's `normalize` gives.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let x = g.constant(&[3.0_f32, 4.0], [2]);
    /// assert_eq!(x.l2_norm(1e-12).evaluate::<f32>()?, [0.6, 0.8]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn l2_norm(self, eps: f32) -> Self {
        self.graph().composite("l2_norm", || {
            require_nonnegative("eps", eps)?;
            let x = self.to(DType::F32);
            let squares = (x * x).sum(-1);
            // The root has no finite slope at 0, so a short row must not reach it.
            let is_short = squares.le(eps * eps);
            Ok(x / is_short.select(eps, is_short.select(1, squares).sqrt()))
        })
    }

    /// Brings each of `groups` groups of channels of `(N, C, ...)` to mean 0 and variance 1. A gain
    /// and a bias are a following `*` and `+`.
    ///
    /// If `groups` does not divide `C`, each has `ceil(C / groups)` channels while they last.
    #[track_caller]
    pub fn group_norm(self, groups: usize, eps: f32) -> Self {
        self.graph().composite("group_norm", || {
            let (channels, shape) = (self.channel_shape()?[0], self.shape());
            require!(
                (1..=channels).contains(&groups),
                "{shape} has no {groups} groups of channels"
            );
            let normalized = |part: Self, width: usize| {
                let len = shape[2..].iter().product::<usize>() * width;
                let rows = part.reshape([shape[0], part.extent(1) / width, len]);
                rows.layer_norm(eps).reshape(part.shape())
            };
            let width = channels.div_ceil(groups);
            let (whole, rest) = (channels - channels % width, channels % width);
            let full_groups = normalized(self.slice(1, ..whole), width);
            Ok(match rest {
                0 => full_groups,
                _ => {
                    self.graph().concat(&[full_groups, normalized(self.slice(1, whole..), rest)], 1)
                }
            })
        })
    }

    /// [`softmax`](Self::softmax) with one more score in each row's denominator.
    ///
    /// `sinks` broadcast to `(..., 1)`: for scores `(H, T, S)`, one for each head is `(H, 1, 1)`.
    #[track_caller]
    pub fn softmax_with_sinks(self, sinks: Self) -> Self {
        self.graph().composite("softmax_with_sinks", || {
            let (scores, shape) = (self.to(DType::F32), self.checked_shape()?);
            let sinks = sinks.to(DType::F32).broadcast_to(shape.with_row_len(1));
            if shape.row_len() == 0 {
                return Ok(scores);
            }
            // It is finite, so that a row that is all -inf gives zeros.
            let largest = scores.max(-1).maximum(sinks).maximum(f32::MIN).detach();
            let shares = (scores - largest).exp();
            let total = shares.sum(-1) + (sinks - largest).exp();
            Ok(shares * (1.0 / total.equals(0).select(1, total)))
        })
    }
}

impl Graph {
    /// ALiBi's `(heads)` factors on the distances in a mask. All are 1 if `max_bias` is 0.
    ///
    /// For a power of two, head `h` has `2^(-max_bias * (h + 1) / heads)`. Further heads take the
    /// slopes between those.
    #[track_caller]
    pub fn alibi_slopes(&self, heads: usize, max_bias: f32) -> Tensor<'_> {
        self.composite("alibi_slopes", || {
            require!((1..=1 << 16).contains(&heads), "{heads} heads are not 1 to 65536");
            require!((0.0..=100.0).contains(&max_bias), "max_bias is {max_bias}, outside 0 to 100");
            let slope = |head| Slopes::new(max_bias, heads).map_or(1.0, |slopes| slopes.of(head));
            Ok(self.constant(&(0..heads).map(slope).collect::<Vec<_>>(), [heads]))
        })
    }
}
