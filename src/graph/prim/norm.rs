//! RMS norm and layer norm.

use super::cut::{Cut, Cutter};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::DType;
use crate::graph::expr::Real;
use crate::graph::grad::{Backward, widened};
use crate::graph::ir::Role;
use crate::graph::{Checked, Tensor, require};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum NormKind {
    /// `x / sqrt(mean(x²) + eps)`
    Rms,
    /// The same, of `x - mean(x)`.
    Layer,
}

/// Normalizes each row of `X`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Norm {
    pub kind: NormKind,
    pub eps: Real,
}

impl Primitive for Norm {
    fn name(&self) -> &'static str {
        match self.kind {
            NormKind::Rms => "rms_norm",
            NormKind::Layer => "layer_norm",
        }
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        let (x, eps) = (operands.rows(Kind::Floats)?, self.eps.get());
        require!(eps.is_finite() && eps >= 0.0, "eps is {eps:?}");
        gives(DType::F32, x.shape())
    }

    fn cuts(&self, node: Cutter<'_>) -> Vec<Cut> {
        node.between_rows()
    }

    fn fusion(&self) -> Fusion {
        Fusion::PrologueAndEpilogue
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        // Only the input is read, so the forward norm can still be fused into its readers.
        step.give(Role::X, |step| {
            let (mut x, mut dy) = (widened(step.input(Role::X)), step.dy());
            if self.kind == NormKind::Layer {
                // The second time takes out the first mean's rounding error, as the forward pass does.
                (x, dy) = (centered(centered(x)), centered(dy));
            }
            let scale = ((x * x).mean(-1) + self.eps.get()).rsqrt();
            Ok((dy - x * ((x * dy).mean(-1) * scale * scale)) * scale)
        })
    }
}

fn centered(rows: Tensor<'_>) -> Tensor<'_> {
    rows - rows.mean(-1)
}

impl Tensor<'_> {
    /// `x / sqrt(mean(x²) + eps)` along the last axis. A learned gain is a following `*`.
    #[track_caller]
    pub fn rms_norm(self, eps: f32) -> Self {
        self.apply(Norm { kind: NormKind::Rms, eps: Real::new(eps) })
    }

    /// `(x - mean) / sqrt(variance + eps)` along the last axis, without gain or bias.
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let x = g.input("x", DType::F32, [2, 3, 4]);
    /// let [gain, bias] = ["gain", "bias"].map(|name| g.input(name, DType::F32, [4]));
    /// assert_eq!((x.layer_norm(1e-5) * gain + bias).shape()[..], [2, 3, 4]);
    /// ```
    #[track_caller]
    pub fn layer_norm(self, eps: f32) -> Self {
        self.apply(Norm { kind: NormKind::Layer, eps: Real::new(eps) })
    }
}
