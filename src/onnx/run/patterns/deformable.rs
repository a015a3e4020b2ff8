//! The weighted sum of samples that ends a deformable attention, as PyTorch's fallback spells it:
//! `(stack([grid_sample(map, grid), ...], -2).flatten(-2) * weights).sum(-1)`.
//!
//! Samples lie with their channels last, so stacking them would transpose each. Here each level is
//! summed as it lies.

use super::Matcher;
use crate::onnx::value::{Id, held_as};
use crate::{DType, Tensor};

impl<'g> Matcher<'_, 'g> {
    /// The sums along the last axis of `product`, as `(batch, channels, queries)`.
    pub(super) fn weighted_samples(&self, product: Id) -> Option<Tensor<'g>> {
        let &[batch, channels, queries, count] = &self.value(product).shape[..] else {
            return None;
        };
        let (levels, weights) = self.orders(product, "Mul").find_map(|[flat, weights]| {
            let fits = self.value(flat).shape == self.value(product).shape
                && self.value(weights).shape[..] == [batch, 1, queries, count];
            let stack = self.unary(flat, "Reshape").filter(|_| fits)?;
            let (node, levels) = self.producer(stack).filter(|(node, _)| node.op == "Concat")?;
            matches!(node.int("axis"), Ok(-2 | 3)).then_some((levels, weights))
        })?;
        let points =
            count.checked_div(levels.len()).filter(|&it| it > 0 && it * levels.len() == count)?;
        let weights = self.tensor(weights)?.permute([0, 2, 3, 1]);
        let sum = |(at, &level): (usize, &Id)| {
            self.unary(self.unary(level, "Unsqueeze")?, "GridSample")?;
            (self.value(level).shape[..] == [batch, channels, queries, 1, points]).then_some(())?;
            let samples = held_as(self.tensor(level)?.squeeze(3).permute([0, 2, 3, 1]), DType::F32);
            Some((samples * weights.slice(2, at * points..(at + 1) * points)).sum(2))
        };
        let sums = levels.iter().enumerate().map(sum).collect::<Option<Vec<_>>>()?;
        Some(sums.into_iter().reduce(|a, b| a + b)?.squeeze(2).transpose(1, 2))
    }
}
