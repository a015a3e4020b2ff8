//! Triangular systems.

use super::cut::{Cut, Cutter};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::{DType, Shape};
use crate::graph::grad::Backward;
use crate::graph::ir::Role;
use crate::graph::{Checked, Tensor, require};

/// The most equations of one `SolveTri`: a thread keeps a column's unknowns in registers.
const MAX_EQUATIONS: usize = 64;

/// The lower triangle of `Weight (..., n, n)`, times the result, is `X (..., n, k)`.
pub(crate) struct SolveTri;

impl Primitive for SolveTri {
    fn name(&self) -> &'static str {
        "solve_tri"
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        let x = operands.take(Role::X, Kind::Floats)?.shape();
        let [rows, _] = x.last_axes();
        let fits = x.len() >= 2 && rows <= MAX_EQUATIONS;
        require!(fits, "{x} is not a matrix of at most {MAX_EQUATIONS} rows");
        operands.shaped(Role::Weight, Kind::Floats, &x.with_row_len(rows))?;
        gives(DType::F32, x)
    }

    fn cuts(&self, node: Cutter<'_>) -> Vec<Cut> {
        let batches = (0..node.rank - 2).map(|axis| node.all_but(&[], axis));
        batches.chain([node.all_but(&[Role::Weight], node.rank - 1)]).collect()
    }

    fn fusion(&self) -> Fusion {
        Fusion::Epilogue
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        step.has_no_gradient()
    }
}

impl Tensor<'_> {
    /// Solves `A X = B` for `X`, where this is the lower-triangular `A (..., n, n)` and `rhs` is
    /// `B (..., n, k)`. The leading axes broadcast.
    ///
    /// What lies above the diagonal has no effect. A zero on it gives infinities or NaN.
    #[track_caller]
    pub fn solve_tri(self, rhs: Self) -> Self {
        let graph = self.graph;
        graph.composite("solve_tri", || {
            let (a, b) = (self.checked_shape()?, rhs.checked_shape()?);
            let batch = Shape::common_batch(&[&a, &b], 2);
            let [rows, columns] = b.last_axes();
            let fits = a.last_axes() == [rows, rows];
            require!(fits && batch.is_some(), "{a} and {b} do not fit (..., n, n) and (..., n, k)");
            let batched = |len| [batch.as_deref().unwrap_or_default(), &[rows, len]].concat();
            Ok(self.broadcast_to(batched(rows)).substitute(rhs.broadcast_to(batched(columns))))
        })
    }

    /// A large system is halved, which leaves most of its work to a matrix product.
    fn substitute(self, rhs: Self) -> Self {
        let (graph, rows) = (self.graph, rhs.extent(-2));
        if rows <= MAX_EQUATIONS {
            let inputs = [(Role::Weight, self), (Role::X, rhs)];
            return graph
                .build("solve_tri", |at| graph.add(SolveTri, graph.operands(&inputs)?, at));
        }
        let middle = (rows / 2).next_multiple_of(MAX_EQUATIONS);
        let (upper, lower) = (self.slice(-2, ..middle), self.slice(-2, middle..));
        let first = upper.slice(-1, ..middle).substitute(rhs.slice(-2, ..middle));
        let rest = rhs.slice(-2, middle..) - lower.slice(-1, ..middle).matmul(first);
        graph.concat(&[first, lower.slice(-1, middle..).substitute(rest)], -2)
    }
}
