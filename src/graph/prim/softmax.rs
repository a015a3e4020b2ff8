//! The softmax.

use super::cut::{Cut, Cutter};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::DType;
use crate::graph::grad::Backward;
use crate::graph::ir::Role;
use crate::graph::{Checked, Tensor};

/// Of each row of `X`.
pub(crate) struct Softmax;

impl Primitive for Softmax {
    fn name(&self) -> &'static str {
        "softmax"
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        gives(DType::F32, operands.rows(Kind::Floats)?.shape())
    }

    fn cuts(&self, node: Cutter<'_>) -> Vec<Cut> {
        node.between_rows()
    }

    fn fusion(&self) -> Fusion {
        Fusion::PrologueAndEpilogue
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        step.give(Role::X, |step| {
            let (y, dy) = (step.output(0), step.dy());
            Ok(y * (dy - (y * dy).sum(-1)))
        })
    }
}

impl Tensor<'_> {
    /// The softmax along the last axis. A row that is all `-inf` gives zeros.
    #[track_caller]
    pub fn softmax(self) -> Self {
        self.apply(Softmax)
    }
}
