//! Elementwise ops that are made of others: bounds, signs, tests and rounding.

use crate::graph::{IntoTensor, Tensor};

impl<'g> Tensor<'g> {
    /// `min(max(x, low), high)`.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// assert_eq!(g.arange(5).clamp(1, 3).evaluate::<i32>()?, [1, 1, 2, 3, 3]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn clamp(self, low: impl IntoTensor<'g>, high: impl IntoTensor<'g>) -> Self {
        self.maximum(low).minimum(high)
    }

    /// 1 above zero, -1 below, and otherwise 0.
    #[track_caller]
    pub fn sign(self) -> Self {
        self.gt(0) - self.lt(0)
    }

    /// `Bool`: whether it is neither infinite nor NaN.
    #[track_caller]
    pub fn is_finite(self) -> Self {
        self.abs().lt(f32::INFINITY)
    }

    /// `Bool`: whether it is NaN.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// assert_eq!(g.constant(&[1.0, f32::NAN], [2]).is_nan().evaluate::<bool>()?, [false, true]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn is_nan(self) -> Self {
        !self.le(self)
    }

    /// `Bool`: whether it is infinite, of either sign.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let x = g.constant(&[f32::NAN, f32::NEG_INFINITY], [2]);
    /// assert_eq!(x.is_inf().evaluate::<bool>()?, [false, true]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn is_inf(self) -> Self {
        self.abs().ge(f32::INFINITY)
    }

    /// The angle with this tangent, from `-π/2` to `π/2`.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// assert_eq!(g.full([], 1.0).atan().evaluate::<f32>()?, [std::f32::consts::FRAC_PI_4]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn atan(self) -> Self {
        self.atan2(1)
    }

    /// Rounds towards positive infinity.
    #[track_caller]
    pub fn ceil(self) -> Self {
        -(-self).floor()
    }

    /// Rounds towards zero.
    #[track_caller]
    pub fn trunc(self) -> Self {
        self.lt(0).select(self.ceil(), self.floor())
    }

    /// Rounds to the nearest integer, and halves away from zero, as ggml and Rust do. PyTorch's
    /// `round` is [`round_even`](Self::round_even).
    #[track_caller]
    pub fn round(self) -> Self {
        // Adding a half first would round 0.49999997 up.
        let whole = self.trunc();
        (self - whole).abs().ge(0.5).select(whole + self.sign(), whole)
    }
}
