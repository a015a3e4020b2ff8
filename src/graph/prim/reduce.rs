//! The sum or the maximum of each row: `X (..., n)` gives `(..., 1)`.

use super::cut::{Cut, Cutter};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::{Axes, DType};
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
        gives(x.dtype.number_type(), x.shape().with_row_len(1))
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
        let order: Axes = (0..shape.len()).filter(|&i| i != axis).chain([axis]).collect();
        shape.0[axis] = 1;
        self.permute(&order[..]).apply(reduction).reshape(shape)
    }

    /// The sum along `axis`, which stays with extent 1. A sum of `I32` or `I64` keeps that type,
    /// and wraps. One of `U8` is `I32`.
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let x = g.input("x", DType::F32, [2, 3, 4]);
    /// assert_eq!(x.sum(1).shape()[..], [2, 1, 4]);
    /// ```
    #[track_caller]
    pub fn sum(self, axis: isize) -> Self {
        match self.stored_dtype() {
            DType::I64 => self.graph.composite("sum", || self.sum_i64(axis)),
            DType::U8 => self.to(DType::I32).sum(axis),
            _ => self.reduce(Reduction::Sum, axis),
        }
    }

    /// The largest value along `axis`, which stays with extent 1. NaN wins. Integers give `I32`,
    /// or `I64` if they are that.
    #[track_caller]
    pub fn max(self, axis: isize) -> Self {
        match self.dtype() {
            DType::I64 => self.graph.composite("max", || self.max_i64(axis)),
            DType::I32 | DType::U8 => self.graph.composite("max", || Ok(self.max_i32(axis))),
            DType::Bool if self.stored_dtype().is_integer() => self.to(DType::F32).max(axis),
            _ => self.reduce(Reduction::Max, axis),
        }
    }

    /// The primitive takes floats, which hold 16 bits at a time exactly.
    fn max_i32(self, axis: isize) -> Self {
        let largest = |half: Self| half.to(DType::F32).max(axis).to(DType::I32);
        let (high, low) = (self.floor_div(1 << 16), self.remainder(1 << 16));
        let top = largest(high);
        top * (1 << 16) + largest(high.equals(top).select(low, 0))
    }
}
