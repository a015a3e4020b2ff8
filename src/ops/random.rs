//! Distributions that are made of [`Tensor::rand_uniform`]'s numbers.

use std::f32::consts::TAU;

use crate::dtype::Shape;
use crate::graph::{Tensor, require};

/// The draws that each element of a truncated normal gets.
const ATTEMPTS: usize = 64;
/// Attempts are made side by side as long as they have no more elements than this.
const ATTEMPT_BUDGET: usize = 1 << 18;

impl Tensor<'_> {
    /// This seed with `count` added to its 64-bit counter: the seed of the numbers that follow.
    ///
    /// For fresh numbers in each run, keep the seed in state and `assign` this to it.
    #[track_caller]
    pub fn advance_seed(self, count: u64) -> Self {
        self.graph().composite("advance_seed", || {
            let (g, shape) = (self.graph(), self.integer_shape("seed")?);
            require!(shape[..] == [4], "the seed must be (4), not {shape}");
            let [low, high] = [count, count >> 32].map(|word| (word as u32).cast_signed());
            // Adding the least integer turns the order of unsigned words into that of signed ones.
            let sum = self.slice(0, 2..3).broadcast_to([4]) + low + i32::MIN;
            let carry = sum.lt(low ^ i32::MIN) * g.arange(4).equals(3);
            Ok(self + g.constant(&[0, 0, low, high], [4]) + carry)
        })
    }

    /// Standard normal numbers from this seed, as for [`rand_uniform`](Self::rand_uniform).
    ///
    /// Element `i` is `sqrt(-2 ln(1 - u)) cos(2π v)`, from the first two words of its block.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let seed = g.constant(&[42, 0, 0, 0], [4]);
    /// assert_eq!(seed.randn([4, 64, 64]).shape()[..], [4, 64, 64]);
    /// ```
    #[track_caller]
    pub fn randn(self, shape: impl Into<Shape>) -> Self {
        self.graph().composite("randn", || {
            let shape = shape.into();
            let radius = (2.0 * (1.0 - self.philox(shape.clone(), 0)).minus_log()).sqrt();
            Ok(radius * (self.philox(shape, 1) * TAU).cos())
        })
    }

    /// Standard normal numbers from `low` to `high`. It uses 64 counters for each.
    ///
    /// Element `i` of `n` is the first of [`randn`](Self::randn)'s elements `i`, `i + n`, and so on
    /// that lies in the range. If 64 do not, it is the last of them, clamped.
    #[track_caller]
    pub fn randn_truncated(self, shape: impl Into<Shape>, low: f32, high: f32) -> Self {
        self.graph().composite("randn_truncated", || {
            require!(low < high, "the range from {low} to {high} is empty");
            let shape = self.randn(shape).checked_shape()?;
            let len = shape.elements();
            let at_once = 1 << (ATTEMPT_BUDGET / len.max(1)).clamp(1, ATTEMPTS).ilog2();
            let draws = |first: usize| {
                self.advance_seed(first as u64 * len as u64).randn([at_once, len]).transpose(0, 1)
            };
            let is_inside = |x: Self| x.ge(low) * x.le(high);
            let mut chosen = draws(ATTEMPTS - at_once).slice(1, at_once - 1..).clamp(low, high);
            for first in (0..ATTEMPTS).step_by(at_once).rev() {
                let mut draws = draws(first);
                if at_once > 1 {
                    draws = draws.take_along_rows(is_inside(draws).argmax());
                }
                chosen = is_inside(draws).select(draws, chosen);
            }
            Ok(chosen.reshape(shape))
        })
    }

    /// `-ln(x)` for `x` up to 1. Near 1, Vulkan bounds only the absolute error of its logarithm,
    /// which may even have the wrong sign. The series of `2 atanh(t)` takes over there.
    pub(super) fn minus_log(self) -> Self {
        let t = (1.0 - self) / (1.0 + self);
        let u = t * t;
        let series = 1.0 + u * (1.0 / 3.0 + u * (1.0 / 5.0 + u * (1.0 / 7.0 + u / 9.0)));
        self.gt(0.6).select(2.0 * t * series, -self.log())
    }
}
