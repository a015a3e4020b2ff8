//! Sums by index: the adjoint of `Gather`.

use super::cut::{Cut, Cutter};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::DType;
use crate::graph::grad::Backward;
use crate::graph::ir::{Role, ValueType};
use crate::graph::{Checked, Tensor, require};

/// `X (B, n, inner...)`, ascending `Ids (B, n)` and `Order (B, n)` give `(B, R, inner...)`, of any
/// `R`. Entry `r` is the sum of the entries `Order[i]` for which `Ids[i]` is `r`.
pub(crate) struct SegmentSum;

impl Primitive for SegmentSum {
    fn name(&self) -> &'static str {
        "index_add"
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        let x = operands.take(Role::X, Kind::Floats)?.shape();
        let ids = operands.extents::<2>(Role::Ids, Kind::Ints)?;
        operands.shaped(Role::Order, Kind::Ints, &ids)?;
        require!(x.starts_with(&ids), "{x} does not fit the ids");
        let rows = operands.declared()?.shape.get(1).copied().unwrap_or(1);
        operands.allow_empty();
        gives(DType::F32, [&[ids[0], rows], &x[2..]].concat())
    }

    fn cuts(&self, node: Cutter<'_>) -> Vec<Cut> {
        use Role::{Destination, Ids, X};
        let entries = Cut::along([(Destination, 1)]).indexed_by(Ids);
        let inner = (2..node.rank).map(|axis| Cut::along([(X, axis), (Destination, axis)]));
        [node.all_but(&[], 0), entries].into_iter().chain(inner).collect()
    }

    fn fusion(&self) -> Fusion {
        Fusion::Epilogue
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        step.give(Role::X, |step| {
            let unsorted = step.distinct_input(Role::Order).argsort();
            let ids = step.input(Role::Ids);
            Ok(step.dy().batched_get_rows(ids.take_along_rows(unsorted.broadcast_to(ids.shape()))))
        })
    }
}

impl Tensor<'_> {
    /// The adjoint of [`get_rows`](Self::get_rows): this tensor `(ids..., inner...)` gives
    /// `(rows, inner...)`, where each row is the sum of the entries that have its id.
    ///
    /// A negative id adds nothing, and one past the end fails the run. The sums are taken in the
    /// same order on every run. The ids are sorted for that, so the cost is not `rows` times their
    /// number.
    #[track_caller]
    pub fn index_add(self, ids: Self, rows: usize) -> Self {
        let sums = self.graph.composite("index_add", || {
            let (shape, id_shape) = (self.checked_shape()?, ids.checked_shape()?);
            require!(
                shape.starts_with(&id_shape),
                "{shape} does not start like the ids {id_shape}"
            );
            let (count, inner) = (id_shape.elements(), &shape[id_shape.len()..]);
            let entries = self.reshape([1, count, inner.iter().product()]);
            let sums = entries.batched_index_add(ids.to_ids().reshape([1, count]), rows)?;
            Ok(sums.reshape([&[rows], inner].concat()))
        });
        ids.check_below("index_add", rows);
        sums
    }

    /// With a batch axis: `(B, n, inner...)` and `ids (B, n)` give `(B, rows, inner...)`.
    pub(crate) fn batched_index_add(self, ids: Self, rows: usize) -> Checked<Self> {
        let layout = self.graph.operand(ids)?.integers("the ids")?.layout;
        // Batches that share their ids sort them once.
        let distinct = if layout.strides.first() == Some(&0) && !layout.is_empty() {
            ids.slice(0, ..1)
        } else {
            ids
        };
        let order = distinct.argsort();
        let [sorted, order] =
            [distinct.take_along_rows(order), order].map(|it| it.broadcast_to(&layout.shape));
        Ok(self.graph.build("index_add", |at| {
            let inputs = [(Role::X, self), (Role::Ids, sorted), (Role::Order, order)];
            let declared = ValueType::new(DType::F32, [1, rows]);
            self.graph.add_as(SegmentSum, self.graph.operands(&inputs)?, declared, at)
        }))
    }
}
