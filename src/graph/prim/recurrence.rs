//! The linear recurrence of which Mamba, RWKV and the delta net are cases.

use super::cut::{Cut, Cutter, Join};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results};
use crate::dtype::DType;
use crate::graph::grad::Backward;
use crate::graph::ir::{Role, ValueType};
use crate::graph::{Checked, require};

/// For each token, `S = S diag(Decay) + (S FeedbackQuery) FeedbackKeyᵀ + Values Keysᵀ`, and
/// output 0 is `S Query`: with `reads_first`, of the `S` before that. `Values` and output 0 are
/// `(B, T, heads..., Dv)`, and the others `(B, T, heads..., Dk)`. The feedback is optional, and
/// its key is `Keys` by default. `S` begins as `Start (N, heads..., Dv, Dk)`, and entry `j` of
/// output 1 `(snapshots, N, heads..., Dv, Dk)` is `S` before the last `j` tokens. `N` is `B`; or `B` is
/// 1, and `Ids (T)` name each token's `S`. An id out of range gives zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Recurrence {
    pub reads_first: bool,
    pub snapshots: usize,
}

impl Primitive for Recurrence {
    fn name(&self) -> &'static str {
        "recurrence"
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        require!(self.snapshots > 0, "there must be at least one snapshot");
        let values = operands.take(Role::Values, Kind::Floats)?.shape();
        let start = operands.take(Role::Start, Kind::Floats)?.shape();
        let rank = values.len();
        let fits = rank >= 3 && start.len() == rank && start[1..rank - 1] == values[2..];
        require!(fits, "the start {start} does not fit the values {values}");
        let keys = values.with_row_len(start.row_len());
        for role in [Role::Query, Role::Keys, Role::Decay] {
            operands.shaped(role, Kind::Floats, &keys)?;
        }
        if operands.optional(Role::FeedbackQuery, Kind::Floats, &keys)? {
            operands.optional(Role::FeedbackKey, Kind::Floats, &keys)?;
        }
        let is_packed = operands.optional(Role::Ids, Kind::Ints, &values[1..2])?;
        let batch = if is_packed { 1 } else { start[0] };
        require!(values[0] == batch, "the values {values} are not a batch of {batch}");
        let states = [&[self.snapshots], &start[..]].concat();
        Ok([values.clone(), states.into()]
            .into_iter()
            .map(|shape| ValueType::new(DType::F32, shape))
            .collect())
    }

    fn cuts(&self, node: Cutter<'_>) -> Vec<Cut> {
        use Role::{
            Decay, Destination, FeedbackKey, FeedbackQuery, Ids, Keys, Query, SecondDestination,
            Start, Values,
        };
        let cut = |axes: &[&[_]]| Cut::along(axes.concat());
        let of_tokens = |axis| {
            [Values, Destination, Query, Keys, Decay, FeedbackQuery, FeedbackKey]
                .map(|it| (it, axis))
        };
        let of_states = |axis| [(Start, axis), (SecondDestination, axis + 1)];
        let last = node.shape(Values).len() - 1;
        let mut cuts: Vec<_> =
            (2..last).map(|axis| cut(&[&of_tokens(axis), &of_states(axis - 1)])).collect();
        cuts.push(cut(&[&of_tokens(last)[..2], &of_states(last - 1)]));
        cuts.push(match node.has(Ids) {
            true => cut(&[&of_states(0)]).indexed_by(Ids).joined_by(Join::Sum),
            false => cut(&[&of_tokens(0), &of_states(0)]),
        });
        // A snapshot could fall in either half.
        if self.snapshots == 1 {
            cuts.push(cut(&[&of_tokens(1), &[(Ids, 0)]]).joined_by(Join::Chain));
        }
        cuts
    }

    fn fusion(&self) -> Fusion {
        Fusion::Epilogue
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        step.has_no_gradient()
    }
}
