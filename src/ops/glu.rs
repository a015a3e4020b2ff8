//! Gated linear units. Most need no op of their own: SwiGLU is `gate.silu() * up`.

use super::require_finite;
use crate::dtype::DType;
use crate::graph::{Tensor, require};

impl Tensor<'_> {
    /// The SwiGLU of gpt-oss, which has `alpha = 1.702` and `limit = 7`.
    ///
    /// With `g = min(self, limit)`, it is `g * sigmoid(alpha * g) * (clamp(up, ±limit) + 1)`.
    #[track_caller]
    pub fn swiglu_oai(self, up: Self, alpha: f32, limit: f32) -> Self {
        self.in_f32("swiglu_oai", |gate| {
            require_finite("alpha", alpha)?;
            require!(limit >= 0.0, "the limit is {limit}");
            let gate = gate.minimum(limit);
            Ok(gate * (gate * alpha).sigmoid() * (up.to(DType::F32).clamp(-limit, limit) + 1.0))
        })
    }
}
