//! Selection of the largest values.

use super::cut::{Cut, Cutter};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results};
use crate::dtype::DType;
use crate::graph::grad::Backward;
use crate::graph::ir::{Role, ValueType};
use crate::graph::{Checked, Tensor, require};

/// `X (..., n)` gives values and `I32` positions, both `(..., k)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TopK {
    pub k: usize,
}

impl Primitive for TopK {
    fn name(&self) -> &'static str {
        "top_k"
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        let (x, k) = (operands.rows(Kind::Floats)?.shape(), self.k);
        require!(k <= x.row_len(), "cannot take {k} of {x}");
        let of = |dtype| ValueType::new(dtype, x.with_row_len(k));
        Ok([DType::F32, DType::I32].into_iter().map(of).collect())
    }

    fn cuts(&self, node: Cutter<'_>) -> Vec<Cut> {
        node.between_rows()
    }

    fn fusion(&self) -> Fusion {
        Fusion::PrologueAndEpilogue
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        step.give(Role::X, |step| {
            let (shape, k) = (step.node[Role::X].shape(), self.k);
            let [dy, positions] =
                [step.dy(), step.output(1)].map(|it| it.reshape([shape.rows(), k]));
            Ok(dy.batched_index_add(positions, shape.row_len())?.reshape(shape))
        })
    }
}

impl Tensor<'_> {
    /// The `k` largest values of each row, largest first, and their `I32` positions.
    ///
    /// The lower position wins a tie, and NaN counts as the largest value.
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let (best, tokens) = g.input("logits", DType::F32, [1, 1000]).top_k(5);
    /// assert_eq!(best.shape()[..], [1, 5]);
    /// assert_eq!(tokens.dtype(), DType::I32);
    /// ```
    #[track_caller]
    pub fn top_k(self, k: usize) -> (Self, Self) {
        let values = self.apply(TopK { k });
        (values, self.graph.second_output(values))
    }
}
