//! Triangular systems.

use super::ir::{Node, Op, Role, ValueType};
use super::{Tensor, require};
use crate::dtype::{DType, Shape};

/// The most equations of one `SolveTri`: a thread keeps a column's unknowns in registers.
pub(crate) const MAX_EQUATIONS: usize = 64;

impl Tensor<'_> {
    /// Solves `A X = B` for `X`, where this is the lower-triangular `A (..., n, n)` and `rhs` is
    /// `B (..., n, k)`. The leading axes broadcast.
    ///
    /// What lies above the diagonal has no effect. A zero on it gives infinities or NaN.
    #[track_caller]
    pub fn solve_tri(self, rhs: Self) -> Self {
        let graph = self.graph;
        graph.composite("solve_tri", || {
            let a = self.operand()?.floats("the matrix")?.layout.shape;
            let b = graph.operand(rhs)?.floats("the right-hand side")?.layout.shape;
            let batch = [&a, &b].iter().try_fold(Shape::default(), |batch, shape| {
                batch.broadcast(&shape[..shape.len().checked_sub(2)?].into())
            });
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
            return graph.build("solve_tri", |at| {
                let inputs = vec![(Role::Weight, self.operand()?), (Role::X, rhs.operand()?)];
                let output = ValueType { dtype: DType::F32, shape: rhs.shape() };
                graph.push(Node::new(Op::SolveTri, inputs, output, at))
            });
        }
        let middle = (rows / 2).next_multiple_of(MAX_EQUATIONS);
        let (upper, lower) = (self.slice(-2, ..middle), self.slice(-2, middle..));
        let first = upper.slice(-1, ..middle).substitute(rhs.slice(-2, ..middle));
        let rest = rhs.slice(-2, middle..) - lower.slice(-1, ..middle).matmul(first);
        graph.concat(&[first, lower.slice(-1, middle..).substitute(rest)], -2)
    }
}
