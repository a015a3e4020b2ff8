//! Reading by index, and writing state.

use std::panic::Location;

use super::elementwise::{WRITABLE_BLOCKS, conversion};
use super::ir::{Node, Op, Operand, Role, ValueType};
use super::tensor::axis_of;
use super::{Checked, Graph, Tensor, require};
use crate::dtype::{DType, Shape};

impl Graph {
    /// Looks `ids` up along `axis` of `table`. Both start with the same `axis` batch axes.
    fn look_up(
        &self,
        table: Operand,
        ids: Operand,
        axis: usize,
        at: &'static Location<'static>,
    ) -> Checked<Operand> {
        let inner = Shape::from(&table.shape()[axis + 1..]);
        let then_inner = |outer: &[usize]| outer.iter().chain(inner.iter()).copied().collect();
        let batch: usize = table.shape()[..axis].iter().product();
        let count = ids.shape().elements() / batch;
        let result: Shape = then_inner(ids.shape());
        let dtype = if table.dtype == DType::I32 { DType::I32 } else { DType::F32 };
        let table_shape = then_inner(&[batch, table.shape()[axis]]);
        let inputs = vec![
            (Role::X, self.reshaped(table, &table_shape, at)?),
            (Role::Ids, self.reshaped(ids, &[batch, count].into(), at)?),
        ];
        let output = ValueType { dtype, shape: then_inner(&[batch, count]) };
        self.reshaped(self.push(Node::new(Op::Gather, inputs, output, at))?, &result, at)
    }

    fn write(
        &self,
        destination: Operand,
        rows: Option<Operand>,
        values: Operand,
        shape: Shape,
        at: &'static Location<'static>,
    ) -> Checked<Operand> {
        let dtype = destination.dtype;
        let is_state = self.producer(&destination, |node| matches!(node.op, Op::State(_)));
        require!(is_state, "only state and views of it can be written");
        require!(
            !destination.layout.may_overlap(),
            "a broadcast or overlapping view cannot be written"
        );
        require!(
            dtype.is_writable(),
            "{dtype} cannot be written; of the quantized types, {WRITABLE_BLOCKS} can"
        );
        // Nothing may read what the same dispatch overwrites.
        let detach =
            |x: Operand| if x.value == destination.value { self.copy(x, at) } else { Ok(x) };
        let expr = conversion(values.dtype, dtype);
        let mut inputs = vec![(Role::Arg(0), detach(values)?.broadcast(&shape)?)];
        if let Some(rows) = rows {
            inputs.push((Role::Rows, detach(rows)?));
        }
        inputs.push((Role::Destination, destination.clone()));
        self.push(Node { expr, ..Node::new(Op::Map, inputs, ValueType { dtype, shape }, at) })?;
        Ok(destination)
    }
}

impl Tensor<'_> {
    /// Looks up entries of the first axis: a table `(R, inner...)` and `I32` ids of any shape
    /// give `(ids..., inner...)`. A negative id gives zeros, and one past the end fails the run.
    ///
    /// The result is `F32`, or `I32` for an `I32` table.
    #[track_caller]
    pub fn get_rows(self, ids: Self) -> Self {
        let rows = self.graph.build("get_rows", |at| {
            let (table, ids) = (self.operand()?, self.graph.operand(ids)?.integers("the ids")?);
            let least_rank = 1 + usize::from(table.dtype.is_quantized());
            require!(table.shape().len() >= least_rank, "{} has no rows", table.describe());
            self.graph.look_up(table, ids, 0, at)
        });
        ids.check_below("get_rows", self.extent(0));
        rows
    }

    /// Looks up positions along one axis: `(outer..., R, inner...)` and `I32` ids of any shape give
    /// `(outer..., ids..., inner...)`, as [`get_rows`](Self::get_rows) does for the first.
    #[track_caller]
    pub fn take(self, axis: isize, ids: Self) -> Self {
        let taken = self.graph.build("take", |at| {
            let (x, ids) = (self.operand()?, self.graph.operand(ids)?.integers("the ids")?);
            let axis = axis_of(x.shape(), axis)?;
            let breaks_blocks = x.dtype.is_quantized() && axis + 1 == x.shape().len();
            require!(!breaks_blocks, "cast {} to F32 first", x.describe());
            let flat = self.graph.reshaped(ids.clone(), &[ids.shape().elements()].into(), at)?;
            let ids = self.graph.reshaped(flat, ids.shape(), at)?;
            let batched = x.shape()[..axis].iter().chain(ids.shape().iter()).copied().collect();
            self.graph.look_up(x, ids.broadcast(&batched)?, axis, at)
        });
        ids.check_below("take", self.extent(axis));
        taken
    }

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
            let sums = entries.batched_index_add(ids.reshape([1, count]), rows)?;
            Ok(sums.reshape([&[rows], inner].concat()))
        });
        ids.check_below("index_add", rows);
        sums
    }

    /// [`Op::Gather`]: `(B, R, inner...)` and `ids (B, n)` give `(B, n, inner...)`.
    pub(crate) fn batched_get_rows(self, ids: Self) -> Self {
        self.graph
            .build("get_rows", |at| self.graph.look_up(self.operand()?, ids.operand()?, 1, at))
    }

    /// The adjoint of [`Op::Gather`]: `(B, n, inner...)` and `ids (B, n)` give `(B, rows, inner...)`.
    pub(crate) fn batched_index_add(self, ids: Self, rows: usize) -> Checked<Self> {
        let layout = self.graph.operand(ids)?.integers("the ids")?.layout;
        // Batches that share their ids sort them once.
        let distinct = if layout.strides.first() == Some(&0) { ids.slice(0, ..1) } else { ids };
        let order = distinct.argsort();
        let [sorted, order] =
            [distinct.take_along_rows(order), order].map(|it| it.broadcast_to(&layout.shape));
        Ok(self.graph.build("index_add", |at| {
            let x = self.operand()?.floats("the entries")?;
            let (sorted, order) = (sorted.operand()?, order.operand()?);
            sorted.extents::<2>("the ids")?;
            require!(x.shape().starts_with(sorted.shape()), "{} does not fit the ids", x.shape());
            let mut shape = x.shape().clone();
            shape.0[1] = rows;
            let inputs = vec![(Role::X, x), (Role::Ids, sorted), (Role::Order, order)];
            let output = ValueType { dtype: DType::F32, shape };
            self.graph.push(Node::new(Op::SegmentSum, inputs, output, at))
        }))
    }

    /// Picks from each row its own elements: `(..., n)` and `I32` ids `(..., k)` give `(..., k)`.
    /// A negative id gives 0, and one past the end fails the run.
    #[track_caller]
    pub fn take_along_rows(self, ids: Self) -> Self {
        let taken = self.graph.build("take_along_rows", |at| {
            let (x, ids) = (self.operand()?, self.graph.operand(ids)?.integers("the ids")?);
            require!(
                !x.shape().is_empty() && x.shape().with_row_len(1) == ids.shape().with_row_len(1),
                "{} and the ids {} must differ in the last axis only",
                x.shape(),
                ids.shape()
            );
            require!(!x.dtype.is_quantized(), "cast {} to F32 first", x.describe());
            let axis = x.shape().len() - 1;
            self.graph.look_up(x, ids, axis, at)
        });
        ids.check_below("take_along_rows", self.extent(-1));
        taken
    }

    /// Overwrites this view of a state tensor with `values`, broadcast and converted.
    #[track_caller]
    pub fn assign(self, values: Self) {
        let _ = self.graph.build("assign", |at| {
            self.graph.write(self.operand()?, None, self.graph.operand(values)?, self.shape(), at)
        });
    }

    /// Writes `values (n, inner...)` to the entries `ids (n)` of this view `(R, inner...)` of a
    /// state tensor, converting or quantizing them.
    ///
    /// A negative id writes nothing, which is how padding is skipped, and one past the end fails
    /// the run. Where an id repeats, the contents of that entry are unspecified.
    #[track_caller]
    pub fn set_rows(self, ids: Self, values: Self) {
        // The ids may be state that this write changes, so their check comes first.
        if let (DType::I32, Some(&entries)) = (ids.stored_dtype(), self.shape().first()) {
            ids.check_below("set_rows", entries);
        }
        let _ = self.graph.build("set_rows", |at| {
            let (table, ids) = (self.operand()?, self.graph.operand(ids)?.integers("the ids")?);
            let [count] = ids.extents("the ids")?;
            let least_rank = 1 + usize::from(table.dtype.is_quantized());
            require!(table.shape().len() >= least_rank, "{} has no rows", table.describe());
            let mut shape = table.shape().clone();
            shape.0[0] = count;
            self.graph.write(table, Some(ids), self.graph.operand(values)?, shape, at)
        });
    }
}
