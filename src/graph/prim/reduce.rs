//! The sum or the maximum of each row: `X (..., n)` gives `(..., 1)`.

use super::cut::{Cut, Cutter};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::graph::expr::Reduction;
use crate::graph::grad::Backward;
use crate::graph::ir::Role;
use crate::graph::{Checked, Tensor};

impl Primitive for Reduction {
    fn name(&self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Max => "max",
        }
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        let x = match self {
            Self::Sum => {
                operands.allow_empty();
                operands.rows(Kind::Numbers)?
            }
            Self::Max => operands.rows(Kind::Floats)?,
        };
        gives(x.number_type(), x.shape().with_row_len(1))
    }

    fn cuts(&self, node: Cutter<'_>) -> Vec<Cut> {
        node.between_rows()
    }

    fn fusion(&self) -> Fusion {
        Fusion::PrologueAndEpilogue
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        step.give(Role::X, |step| match self {
            Self::Sum => Ok(step.dy()),
            // Equal maxima share the gradient, as in PyTorch's `amax`.
            Self::Max => {
                let is_largest = step.input(Role::X).equals(step.output(0));
                Ok(is_largest * (step.dy() / is_largest.sum(-1)))
            }
        })
    }
}

impl Tensor<'_> {
    #[track_caller]
    fn reduce(self, reduction: Reduction, axis: isize) -> Self {
        let Some(axis) = self.resolve_axis(reduction.name(), axis) else {
            return Self::failed(self.graph);
        };
        let mut shape = self.shape();
        let order: Vec<usize> = (0..shape.len()).filter(|&i| i != axis).chain([axis]).collect();
        shape.0[axis] = 1;
        self.permute(order).apply(reduction).reshape(shape)
    }

    /// The sum along `axis`, which stays with extent 1. A sum of `I32` is `I32`, and wraps.
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let x = g.input("x", DType::F32, [2, 3, 4]);
    /// assert_eq!(x.sum(1).shape()[..], [2, 1, 4]);
    /// ```
    #[track_caller]
    pub fn sum(self, axis: isize) -> Self {
        self.reduce(Reduction::Sum, axis)
    }

    /// The largest value along `axis`, which stays with extent 1. NaN wins.
    #[track_caller]
    pub fn max(self, axis: isize) -> Self {
        self.reduce(Reduction::Max, axis)
    }
}
