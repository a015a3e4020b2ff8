//! Reading by index.

use super::cut::{Cut, Cutter, Join};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::{DType, Shape};
use crate::graph::builder::Caller;
use crate::graph::grad::Backward;
use crate::graph::ir::{Operand, Role};
use crate::graph::tensor::axis_of;
use crate::graph::{Checked, Graph, Tensor, require};

/// `X (B, R, inner...)` and `Ids (B, n)` give `(B, n, inner...)`. An id out of range gives 0.
pub(crate) struct Gather;

impl Primitive for Gather {
    fn name(&self) -> &'static str {
        "gather"
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        let x = operands.take(Role::X, Kind::Any)?;
        let [batch, count] = operands.extents(Role::Ids, Kind::Ints)?;
        let fits =
            x.shape().len() >= 2 + usize::from(x.dtype.is_quantized()) && x.shape()[0] == batch;
        require!(fits, "{} is not a batch of {batch} tables", x.describe());
        operands.allow_empty();
        gives(x.dtype.number_type(), [&[batch, count], &x.shape()[2..]].concat())
    }

    fn cuts(&self, node: Cutter<'_>) -> Vec<Cut> {
        use Role::{Ids, X};
        let entries = Cut::along([(X, 1)]).indexed_by(Ids).joined_by(Join::Sum);
        let inner = (2..node.rank).map(|axis| node.all_but(&[Ids], axis));
        [node.all_but(&[], 0), node.all_but(&[X], 1), entries].into_iter().chain(inner).collect()
    }

    fn fusion(&self) -> Fusion {
        Fusion::Epilogue
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        let rows = step.node[Role::X].shape()[1];
        step.give(Role::X, |step| step.dy().batched_index_add(step.input(Role::Ids), rows))
    }
}

impl Graph {
    /// Looks `ids` up along `axis` of `table`. Both start with the same `axis` batch axes.
    fn look_up(&self, table: Operand, ids: Operand, axis: usize, at: Caller) -> Checked<Operand> {
        if table.dtype == DType::I64 {
            let [low, high] =
                self.words_of(&table).map(|it| self.look_up(it, ids.clone(), axis, at));
            return self.join_words([low?, high?], at);
        }
        let is_bytes = table.dtype == DType::U8;
        let inner = Shape::from(&table.shape()[axis + 1..]);
        let then_inner = |outer: &[usize]| outer.iter().chain(inner.iter()).copied().collect();
        let batch: usize = table.shape()[..axis].iter().product();
        let count = ids.shape()[axis..].iter().product();
        let result: Shape = then_inner(ids.shape());
        let table_shape = then_inner(&[batch, table.shape()[axis]]);
        let inputs = vec![
            (Role::X, self.reshaped(table, &table_shape, at)?),
            (Role::Ids, self.reshaped(ids, &[batch, count].into(), at)?),
        ];
        let found = self.reshaped(self.add(Gather, inputs, at)?, &result, at)?;
        if is_bytes { self.converted(found, DType::U8, at) } else { Ok(found) }
    }
}

impl Tensor<'_> {
    /// Looks up entries of the first axis: a table `(R, inner...)` and integer ids of any shape
    /// give `(ids..., inner...)`. A negative id gives zeros, and one past the end fails the run.
    ///
    /// The result is `F32`, unless the table is `I32`, `I64` or `U8`, which it keeps. The ids may
    /// have any of those three types.
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let embeddings = g.input("embeddings", DType::F16, [1000, 64]);
    /// assert_eq!(embeddings.get_rows(g.input("tokens", DType::I32, [2, 7])).shape()[..], [2, 7, 64]);
    /// ```
    #[track_caller]
    pub fn get_rows(self, ids: Self) -> Self {
        let narrow = ids.to_ids();
        let rows = self.graph.build("get_rows", |at| {
            let (table, ids) = (self.operand()?, self.graph.operand(narrow)?.integers("the ids")?);
            let least_rank = 1 + usize::from(table.dtype.is_quantized());
            require!(table.shape().len() >= least_rank, "{} has no rows", table.describe());
            self.graph.look_up(table, ids, 0, at)
        });
        ids.check_below("get_rows", self.extent(0));
        rows
    }

    /// Looks up positions along one axis: `(outer..., R, inner...)` and integer ids of any shape give
    /// `(outer..., ids..., inner...)`, as [`get_rows`](Self::get_rows) does for the first.
    #[track_caller]
    pub fn take(self, axis: isize, ids: Self) -> Self {
        let narrow = ids.to_ids();
        let taken = self.graph.build("take", |at| {
            let (x, ids) = (self.operand()?, self.graph.operand(narrow)?.integers("the ids")?);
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

    /// Picks from each row its own elements: `(..., n)` and integer ids `(..., k)` give `(..., k)`.
    /// A negative id gives 0, and one past the end fails the run.
    #[track_caller]
    pub fn take_along_rows(self, ids: Self) -> Self {
        let narrow = ids.to_ids();
        let taken = self.graph.build("take_along_rows", |at| {
            let (x, ids) = (self.operand()?, self.graph.operand(narrow)?.integers("the ids")?);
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

    /// The primitive itself: `(B, R, inner...)` and `ids (B, n)` give `(B, n, inner...)`.
    pub(crate) fn batched_get_rows(self, ids: Self) -> Self {
        self.graph
            .build("get_rows", |at| self.graph.look_up(self.operand()?, ids.operand()?, 1, at))
    }
}
