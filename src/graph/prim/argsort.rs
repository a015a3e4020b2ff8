//! Sorting.

use super::cut::{Cut, Cutter};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::DType;
use crate::graph::grad::Backward;
use crate::graph::{Checked, Tensor};

/// `X (..., n)` gives the `I32` positions that sort each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Argsort {
    pub descending: bool,
}

impl Primitive for Argsort {
    fn name(&self) -> &'static str {
        "argsort"
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        gives(DType::I32, operands.rows(Kind::Numbers)?.shape())
    }

    fn cuts(&self, node: Cutter<'_>) -> Vec<Cut> {
        node.between_rows()
    }

    fn fusion(&self) -> Fusion {
        Fusion::PrologueAndEpilogue
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        step.has_no_gradient()
    }
}

impl Tensor<'_> {
    /// The `I32` positions that put each row of floats or integers in ascending order.
    ///
    /// The lower position is first on a tie, and NaN counts as the largest value.
    #[track_caller]
    pub fn argsort(self) -> Self {
        self.apply(Argsort { descending: false })
    }

    /// Like [`argsort`](Self::argsort), with the largest value first.
    #[track_caller]
    pub fn argsort_descending(self) -> Self {
        self.apply(Argsort { descending: true })
    }
}
