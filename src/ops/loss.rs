//! Losses. Their gradients come from [`Graph::gradients`](crate::Graph::gradients).

use super::parts::{position, require_finite};
use crate::dtype::DType;
use crate::graph::{Checked, Tensor, require};

impl Tensor<'_> {
    /// The mean cross entropy of rows of logits `(..., C)`, as a scalar.
    ///
    /// `targets` are probabilities of the same shape, or `I32` classes `(...)`. A negative class,
    /// such as -100, leaves its row out of the mean, which is 0 if no row is left. A class of `C` or
    /// more fails the run.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let loss = g.full([2, 4], 0.0).cross_entropy(g.constant(&[3, -100], [2]));
    /// assert!((loss.evaluate::<f32>()?[0] - 4.0_f32.ln()).abs() < 1e-6);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn cross_entropy(self, targets: Self) -> Self {
        let loss = self.graph().composite("cross_entropy", || {
            let (logits, shape) = (self.to(DType::F32), self.checked_shape()?);
            let largest = logits.max(-1).detach();
            let log_sums = (logits - largest).exp().sum(-1).log();
            if !targets.holds_ids() {
                self.require_like(targets)?;
                let terms = targets * (log_sums - (logits - largest));
                return Ok(terms.sum_all() / shape.rows() as f32);
            }
            let given = targets.checked_shape()?;
            require!(
                shape.split_last().is_some_and(|(_, rows)| *rows == *given),
                "the logits {shape} and the classes {given} do not fit (..., C) and (...)"
            );
            let classes = targets.to_ids().reshape(shape.with_row_len(1));
            let counts = classes.ge(0) * classes.lt(position(shape.row_len())?);
            let losses = log_sums - (logits.take_along_rows(classes) - largest);
            Ok(counts.select(losses, 0.0).sum_all() / counts.sum_all().maximum(1))
        });
        if targets.holds_ids() {
            targets.check_below("cross_entropy", self.shape().row_len());
        }
        loss
    }

    /// Cross entropy where each row `(..., n)` holds several distributions, which start at
    /// `offsets`; the last offset is `n`. Returns each row's sum `(..., 1)` and the probabilities.
    ///
    /// A logit of `-inf` takes its entry out. Probabilities count as at least 1e-12.
    #[track_caller]
    pub fn segmented_cross_entropy(self, targets: Self, offsets: &[usize]) -> (Self, Self) {
        self.graph().composite("segmented_cross_entropy", || {
            self.require_like(targets)?;
            let len = self.checked_shape()?.row_len();
            require!(
                offsets.first() == Some(&0) && offsets.last() == Some(&len) && offsets.is_sorted(),
                "the offsets {offsets:?} do not rise from 0 to {len}"
            );
            let segments = offsets.windows(2).filter(|ends| ends[0] < ends[1]);
            let parts: Vec<_> =
                segments.map(|ends| self.slice(-1, ends[0]..ends[1]).softmax()).collect();
            let probabilities = self.graph().concat(&parts, -1);
            let terms = -targets * probabilities.maximum(1e-12).log();
            Ok((self.equals(f32::NEG_INFINITY).select(0.0, terms).sum(-1), probabilities))
        })
    }

    /// The mean of `(self - targets)²`, as a scalar.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let loss = g.constant(&[1.0_f32, 3.0], [2]).mse_loss(g.full([2], 0.0));
    /// assert_eq!(loss.evaluate::<f32>()?, [5.0]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn mse_loss(self, targets: Self) -> Self {
        self.graph().composite("mse_loss", || {
            self.require_like(targets)?;
            let error = self.to(DType::F32) - targets;
            Ok((error * error).sum_all() / self.shape().elements() as f32)
        })
    }

    /// The binary cross entropy of each logit with its target probability. The term of the positive
    /// class is multiplied by `positive_weight`.
    #[track_caller]
    pub fn bce_with_logits(self, targets: Self, positive_weight: f32) -> Self {
        self.graph().composite("bce_with_logits", || {
            self.require_like(targets)?;
            require_finite("the positive weight", positive_weight)?;
            let (logits, targets) = (self.to(DType::F32), targets.to(DType::F32));
            Ok(targets * positive_weight * (-logits).softplus()
                + (1.0 - targets) * logits.softplus())
        })
    }

    /// Targets that merely broadcast are nearly always a mistake.
    fn require_like(self, targets: Self) -> Checked<()> {
        let (shape, given) = (self.checked_shape()?, targets.checked_shape()?);
        require!(shape == given, "the targets are {given}, but the predictions {shape}");
        Ok(())
    }
}
