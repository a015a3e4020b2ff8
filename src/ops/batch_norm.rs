//! Batch normalization.

use super::parts::{require_nonnegative, require_shape};
use crate::dtype::DType;
use crate::graph::{Checked, Tensor, require};

impl Tensor<'_> {
    /// `(x - mean) / sqrt(variance + eps) * gain + bias`, for `(N, C, ...)` and vectors `(C)`.
    ///
    /// After a convolution, it runs in that kernel.
    #[track_caller]
    pub fn batch_norm(self, mean: Self, variance: Self, gain: Self, bias: Self, eps: f32) -> Self {
        self.graph().composite("batch_norm", || {
            require_nonnegative("eps", eps)?;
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
            let (channels, shape) = (self.channel_shape()?[0], self.shape());
            let count = shape[0] * shape[2..].iter().product::<usize>();
            require!(count > 1, "{shape} has fewer than two values in each channel");
            require!((0.0..=1.0).contains(&momentum), "the momentum is {momentum}");
            require_shape(running_mean, "the running mean", &[channels])?;
            require_shape(running_variance, "the running variance", &[channels])?;

            let average = |x: Self| {
                let summed = [2, 0].into_iter().filter(|&axis| x.extent(axis) > 1);
                summed.fold(x, |x, axis| x.sum(axis)).reshape([channels]) / count as f32
            };
            let x = self.floating().reshape([shape[0], channels, count / shape[0]]);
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

    /// A view of `vector` at this tensor's shape, so that work on it needs no dispatch of its own.
    fn per_channel(self, vector: Self, what: &str) -> Checked<Self> {
        let column = self.channel_shape()?;
        require_shape(vector, what, &column[..1])?;
        Ok(vector.reshape(column).broadcast_to(self.shape()))
    }
}
