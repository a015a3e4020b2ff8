//! Running sums.

use super::cut::{Cut, Cutter};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::DType;
use crate::graph::grad::Backward;
use crate::graph::ir::Role;
use crate::graph::{Checked, Tensor};

/// The inclusive running sum of each row of `X`, in `F32` or wrapping `I32`.
pub(crate) struct Cumsum;

impl Primitive for Cumsum {
    fn name(&self) -> &'static str {
        "cumsum"
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        let x = operands.rows(Kind::Numbers)?;
        gives(x.dtype.number_type(), x.shape())
    }

    fn cuts(&self, node: Cutter<'_>) -> Vec<Cut> {
        node.between_rows()
    }

    fn fusion(&self) -> Fusion {
        Fusion::PrologueAndEpilogue
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        // A running sum from the other end.
        step.give(Role::X, |step| {
            let len = step.node.output().shape.row_len();
            let reversed = -step.graph().arange(len) + (len - 1) as i32;
            Ok(step.dy().take(-1, reversed).cumsum(-1).take(-1, reversed))
        })
    }
}

impl Tensor<'_> {
    /// The running sum along `axis`, each element included. Its type is that of
    /// [`sum`](Self::sum).
    #[track_caller]
    pub fn cumsum(self, axis: isize) -> Self {
        self.graph.composite("cumsum", || match self.stored_dtype() {
            DType::I64 => self.cumsum_i64(axis),
            DType::U8 => Ok(self.to(DType::I32).cumsum(axis)),
            _ => Ok(self.transpose(axis, -1).apply(Cumsum).transpose(axis, -1)),
        })
    }
}
