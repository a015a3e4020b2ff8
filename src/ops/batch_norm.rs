//! Batch normalization.

use super::parts::require_shape;
use crate::dtype::{DType, Shape};
use crate::graph::{Checked, Tensor, require};

impl Tensor<'_> {
    /// `(x - mean) / sqrt(variance + eps) * gain + bias`, for `(N, C, ...)` and vectors `(C)`.
    ///
    /// After a convolution, it runs in that kernel.
    #[track_caller]
    pub fn batch_norm(self, mean: Self, variance: Self, gain: Self, bias: Self, eps: f32) -> Self {
        self.graph().composite("batch_norm", || {
            require!(eps.is_finite() && eps >= 0.0, "eps is {eps}");
            let mean = self.per_channel(mean, "the mean")?;
            let variance = self.per_channel(variance, "the variance")?.to(DType::F32);
            let normalized = (self.to(DType::F32) - mean) * (variance + eps).rsqrt();
            Ok(normalized * self.per_channel(gain, "the gain")?
                + self.per_channel(bias, "the bias")?)
        })
    }

    /// [`batch_norm`](Self::batch_norm) with each channel's own mean and biased variance.
    ///
    /// `running_mean` and `running_variance` are state. They move towards the mean and the unbiased
    /// variance by the share `momentum`, as in PyTorch. A channel that holds Inf or NaN leaves them as
    /// they are.
    #[track_caller]
    pub fn batch_norm_train(
        self,
        running_mean: Self,
        running_variance: Self,
        gain: Self,
        bias: Self,
        momentum: f32,
        eps: f32,
    ) -> Self {
        self.graph().composite("batch_norm_train", || {
            let shape = self.channelled_shape()?;
            let (samples, channels) = (shape[0], shape[1]);
            let count = shape.elements() / channels;
            require!(count > 1, "{shape} has only one value in each channel");
            require!((0.0..=1.0).contains(&momentum), "the momentum is {momentum}");
            require_shape(running_mean, "the running mean", &[channels])?;
            require_shape(running_variance, "the running variance", &[channels])?;

            let average = |x: Self| {
                let summed = [2, 0].into_iter().filter(|&axis| x.extent(axis) > 1);
                summed.fold(x, |x, axis| x.sum(axis)).reshape([channels]) / count as f32
            };
            let x = self.floating().reshape([samples, channels, count / samples]);
            // The mean of a constant channel must be exact, or its rounding error is normalized.
            let estimate = average(x).detach();
            let mean = estimate + average(x - estimate.unsqueeze(-1));
            let deviations = x - mean.unsqueeze(-1);
            let variance = average(deviations * deviations);
            let unbiased = variance * (count as f64 / (count - 1) as f64) as f32;
            for (running, new) in [(running_mean, mean), (running_variance, unbiased)] {
                let old = running.to(DType::F32);
                let moved = old * (1.0 - momentum) + new.detach() * momentum;
                running.assign(unbiased.is_finite().select(moved, old));
            }
            Ok(self.batch_norm(mean, variance, gain, bias, eps))
        })
    }

    fn channelled_shape(self) -> Checked<Shape> {
        let shape = self.checked_shape()?;
        require!(shape.len() >= 2, "{shape} does not fit (N, C, ...)");
        Ok(shape)
    }

    /// A view of `vector` at this tensor's shape, so that work on it needs no dispatch of its own.
    fn per_channel(self, vector: Self, what: &str) -> Checked<Self> {
        let shape = self.channelled_shape()?;
        require_shape(vector, what, &shape[1..2])?;
        let column: Shape = [shape[1]].into_iter().chain(shape[2..].iter().map(|_| 1)).collect();
        Ok(vector.reshape(column).broadcast_to(shape))
    }
}
