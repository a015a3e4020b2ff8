//! Activations. At a kink, each takes the branch whose slope PyTorch reports there.

use super::parts::require_finite;
use crate::dtype::DType;
use crate::graph::{Checked, Tensor, require};

impl Tensor<'_> {
    /// A composite elementwise op that computes in `F32`, so that a narrow type rounds only once.
    #[track_caller]
    fn in_f32(self, op: &'static str, rule: impl FnOnce(Self) -> Checked<Self>) -> Self {
        self.graph().composite(op, || Ok(rule(self.to(DType::F32))?.to_float_type_of(self)))
    }

    /// `x` above zero, else `slope * x`.
    #[track_caller]
    pub fn leaky_relu(self, slope: f32) -> Self {
        self.in_f32("leaky_relu", |x| {
            require_finite("the slope", slope)?;
            Ok(x.gt(0).select(x, x * slope))
        })
    }

    /// `x` above zero, else `alpha * (exp(x) - 1)`.
    #[track_caller]
    pub fn elu(self, alpha: f32) -> Self {
        self.in_f32("elu", |x| {
            require_finite("alpha", alpha)?;
            // The branch that is not taken must not overflow, or its gradient would be 0 × ∞.
            let is_positive = x.gt(0);
            Ok(is_positive.select(x, is_positive.select(0, x).expm1() * alpha))
        })
    }

    /// `clamp((x + 3) / 6, 0, 1)`.
    #[track_caller]
    pub fn hardsigmoid(self) -> Self {
        self.in_f32("hardsigmoid", |x| Ok(x.le(-3).select(0, x.ge(3).select(1, (x + 3) / 6))))
    }

    /// `x * hardsigmoid(x)`.
    #[track_caller]
    pub fn hardswish(self) -> Self {
        self.in_f32("hardswish", |x| Ok(x * x.hardsigmoid()))
    }

    /// The xIELU of Apertus, from its parameters as they are stored.
    ///
    /// It is `softplus(alpha_p) * x² + beta * x` above zero, and otherwise
    /// `(beta + softplus(alpha_n)) * (expm1(min(x, eps)) - x) + beta * x`.
    #[track_caller]
    pub fn xielu(self, alpha_n: f32, alpha_p: f32, beta: f32, eps: f32) -> Self {
        self.in_f32("xielu", |x| {
            let parameters = [("alpha_n", alpha_n), ("alpha_p", alpha_p), ("beta", beta)];
            for (name, value) in parameters.into_iter().chain([("eps", eps)]) {
                require_finite(name, value)?;
            }
            let softplus = |alpha: f32| alpha.max(0.0) + (-alpha.abs()).exp().ln_1p();
            let above = x * x * softplus(alpha_p);
            let below = (x.minimum(eps).expm1() - x) * (beta + softplus(alpha_n));
            Ok(x.gt(0).select(above, below) + x * beta)
        })
    }

    /// `x + sin(alpha * x)² / beta`, with both broadcast: `(C, 1)` for the channels of `(N, C, L)`.
    ///
    /// Plain Snake has `beta = alpha`. A `beta` below 1e-9 in size counts as ±1e-9.
    #[track_caller]
    pub fn snake(self, alpha: Self, beta: Self) -> Self {
        const LEAST: f32 = 1e-9;
        self.in_f32("snake", |x| {
            let beta = beta.to(DType::F32);
            let divisor = beta.abs().lt(LEAST).select(beta.lt(0).select(-LEAST, LEAST), beta);
            let wave = (x * alpha).sin();
            Ok(x + wave * wave / divisor)
        })
    }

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
