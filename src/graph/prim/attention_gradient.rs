//! The gradients of attention's queries, keys and values, without a matrix of scores.

use super::cut::{Cut, Cutter, Join};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use super::scoring::{self, Scoring};
use crate::dtype::DType;
use crate::graph::grad::Backward;
use crate::graph::ir::{Operand, Role};
use crate::graph::{Checked, require};

/// The operand of attention whose gradient is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Differentiated {
    Query,
    Keys,
    Values,
}

impl Differentiated {
    pub const ALL: [Self; 3] = [Self::Query, Self::Keys, Self::Values];

    pub fn role(self) -> Role {
        match self {
            Self::Query => Role::Query,
            Self::Keys => Role::Keys,
            Self::Values => Role::Values,
        }
    }
}

/// The gradient of one operand of `Attention`, in its shape. It has the same operands but for
/// `Sinks`, and also `Upstream (..., T, H, Dv)` and `Statistics (..., T, H, 3)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AttentionGradient {
    pub scoring: Scoring,
    pub of: Differentiated,
}

impl Primitive for AttentionGradient {
    fn name(&self) -> &'static str {
        "attention_gradient"
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        require!(operands.peek(Role::Pages).is_none(), "attention over pages has no gradient");
        let results = self.scoring.take_operands(operands)?;
        operands.shaped(Role::Upstream, Kind::Floats, &results)?;
        operands.shaped(Role::Statistics, Kind::Floats, &results.with_row_len(3))?;
        gives(DType::F32, operands.peek(self.of.role()).map_or(&results, Operand::shape))
    }

    fn cuts(&self, node: Cutter<'_>) -> Vec<Cut> {
        match self.of {
            Differentiated::Query => scoring::cuts(node, Join::Apart, Join::Sum),
            Differentiated::Keys | Differentiated::Values => {
                scoring::cuts(node, Join::Sum, Join::Apart)
            }
        }
    }

    fn fusion(&self) -> Fusion {
        Fusion::Epilogue
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        step.has_no_gradient()
    }
}
