//! Reductions and softmax along any axis. A reduced axis stays, with extent 1.

use crate::dtype::DType;
use crate::graph::Tensor;

impl Tensor<'_> {
    /// The `F32` mean along `axis`, which stays with extent 1.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let x = g.constant(&[1.0_f32, 2.0, 3.0, 6.0], [2, 2]);
    /// assert_eq!(x.mean(-1).evaluate::<f32>()?, [1.5, 4.5]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn mean(self, axis: isize) -> Self {
        self.floating().sum(axis) / self.extent(axis) as f32
    }

    /// The smallest value along `axis`, which stays with extent 1. NaN wins.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let x = g.constant(&[1.0_f32, 5.0, 3.0, 2.0], [2, 2]);
    /// assert_eq!(x.min(0).evaluate::<f32>()?, [1.0, 2.0]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn min(self, axis: isize) -> Self {
        self.graph().composite("min", || Ok(self.reversed_order().max(axis).reversed_order()))
    }

    /// Its own inverse. The least integer has no negative, but it has a complement.
    pub(super) fn reversed_order(self) -> Self {
        if self.stored_dtype().is_integer() { -(self + 1) } else { -self }
    }

    /// The `F32` variance along `axis`, which stays with extent 1.
    ///
    /// The sum of squares is divided by the extent less `correction`. PyTorch's default is 1, and
    /// NumPy's is 0.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let x = g.constant(&[1.0_f32, 3.0], [2]);
    /// assert_eq!(x.var(0, 1).evaluate::<f32>()?, [2.0]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn var(self, axis: isize, correction: usize) -> Self {
        self.graph().composite("var", || {
            // The second pass takes out the rounding error of the first mean.
            let centered = (0..2).fold(self.to(DType::F32), |x, _| x - x.mean(axis));
            let count = self.extent(axis).saturating_sub(correction);
            Ok((centered * centered).sum(axis) / count as f32)
        })
    }

    /// The square root of [`var`](Self::var). Where it is 0, so is its gradient.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let x = g.constant(&[1.0_f32, 5.0], [2]);
    /// assert_eq!(x.std(0, 0).evaluate::<f32>()?, [2.0]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn std(self, axis: isize, correction: usize) -> Self {
        self.graph().composite("std", || {
            let variance = self.var(axis, correction);
            let is_zero = variance.equals(0);
            Ok(is_zero.select(0, is_zero.select(1, variance).sqrt()))
        })
    }

    /// `Bool`: whether some element along `axis` is not 0. The axis stays with extent 1.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let x = g.constant(&[0, 0, 0, 7], [2, 2]);
    /// assert_eq!(x.any(-1).evaluate::<bool>()?, [false, true]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn any(self, axis: isize) -> Self {
        self.graph().composite("any", || Ok(self.cast(DType::Bool).floating().sum(axis).gt(0)))
    }

    /// `Bool`: whether no element along `axis` is 0. The axis stays with extent 1.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let x = g.constant(&[1, 2, 0, 7], [2, 2]);
    /// assert_eq!(x.all(-1).evaluate::<bool>()?, [true, false]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn all(self, axis: isize) -> Self {
        self.graph().composite("all", || Ok(self.equals(0).floating().sum(axis).equals(0)))
    }

    /// [`softmax`](Self::softmax) along any axis.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// assert_eq!(g.full([2, 1], 3.0).softmax_along(0).evaluate::<f32>()?, [0.5, 0.5]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn softmax_along(self, axis: isize) -> Self {
        self.graph().composite("softmax_along", || Ok(self.along(axis, Self::softmax)))
    }

    /// The logarithm of the softmax along `axis`, which is finite even where the softmax rounds
    /// to 0.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let logits = g.constant(&[0.0_f32, 500.0], [2]);
    /// assert_eq!(logits.log_softmax(-1).evaluate::<f32>()?, [-500.0, 0.0]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn log_softmax(self, axis: isize) -> Self {
        self.graph().composite("log_softmax", || {
            let x = self.to(DType::F32);
            if x.extent(axis) == 0 {
                return Ok(x);
            }
            let shifted = x - x.max(axis).detach();
            Ok(shifted - shifted.exp().sum(axis).log())
        })
    }

    /// The sum along `axis`, which is removed.
    pub(super) fn sum_away(self, axis: isize) -> Self {
        self.sum(axis).squeeze(axis)
    }

    /// The sum of all elements, as a scalar. Rows are summed first, and so in parallel.
    pub(crate) fn sum_all(self) -> Self {
        let shape = self.shape();
        let rows = if shape.row_len() > 1 && shape.rows() > 1 { self.sum(-1) } else { self };
        rows.flatten(0, -1).sum_away(0)
    }
}
