//! The sinusoidal embedding of a diffusion model's time steps.

use crate::dtype::DType;
use crate::graph::{Tensor, require};

impl Tensor<'_> {
    /// Times `(...)` give `(..., len)`: with `h = len / 2`, the cosines of
    /// `time * max_period^(-j / h)` for `j < h`, then their sines, and a zero if `len` is odd.
    #[track_caller]
    pub fn timestep_embedding(self, len: usize, max_period: f32) -> Self {
        self.graph().composite("timestep_embedding", || {
            require!((2..=1 << 20).contains(&len), "the length {len} is not 2 to 2^20");
            require!(max_period.is_finite() && max_period > 0.0, "max_period is {max_period}");
            let (g, half) = (self.graph(), len / 2);
            let frequency =
                |j: usize| f64::from(max_period).powf(-((j % half) as f64) / half as f64) as f32;
            let frequencies = g.constant(&(0..len).map(frequency).collect::<Vec<_>>(), [len]);
            let (angles, places) = (self.to(DType::F32).unsqueeze(-1) * frequencies, g.arange(len));
            let sines = places.lt(2 * half as i32).select(angles.sin(), 0);
            Ok(places.lt(half as i32).select(angles.cos(), sines))
        })
    }
}
