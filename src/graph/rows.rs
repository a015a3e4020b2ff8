//! Ops that work on one row at a time: reductions, norms, softmax, selection and rotation.

use super::expr::Real;
use super::ir::{Node, NormKind, Op, Operand, Pairing, Reduction, Role, Routing, Value, ValueType};
use super::{Checked, Tensor, require};
use crate::dtype::DType;

impl Operand {
    fn float_rows(self) -> Checked<Self> {
        require!(!self.shape().is_empty(), "a scalar has no rows");
        self.floats("the input")
    }

    fn number_rows(self) -> Checked<Self> {
        require!(!self.shape().is_empty(), "a scalar has no rows");
        if self.dtype == DType::I32 { Ok(self) } else { self.floats("the input") }
    }

    fn f32_with_row_len(&self, len: usize) -> ValueType {
        ValueType { dtype: DType::F32, shape: self.shape().with_row_len(len) }
    }
}

impl Tensor<'_> {
    #[track_caller]
    pub(super) fn row_op(self, op: Op) -> Self {
        self.graph.build(op.name(), |at| {
            let takes_ints =
                matches!(op, Op::Reduce(Reduction::Sum) | Op::Cumsum | Op::Argsort { .. });
            let x = self.operand()?;
            let x = if takes_ints { x.number_rows()? } else { x.float_rows()? };
            if let Op::Norm { eps, .. } = op {
                require!(eps.get().is_finite() && eps.get() >= 0.0, "eps is {eps:?}");
            }
            let len = if matches!(op, Op::Reduce(_)) { 1 } else { x.shape().row_len() };
            let mut output = x.f32_with_row_len(len);
            if x.dtype == DType::I32 || matches!(op, Op::Argsort { .. }) {
                output.dtype = DType::I32;
            }
            self.graph.push(Node::new(op, vec![(Role::X, x)], output, at))
        })
    }

    #[track_caller]
    fn reduce(self, reduction: Reduction, axis: isize) -> Self {
        let op = Op::Reduce(reduction);
        let Some(axis) = self.resolve_axis(op.name(), axis) else {
            return Self::failed(self.graph);
        };
        let mut shape = self.shape();
        let order: Vec<usize> = (0..shape.len()).filter(|&i| i != axis).chain([axis]).collect();
        shape.0[axis] = 1;
        self.permute(order).row_op(op).reshape(shape)
    }

    /// The sum along `axis`, which stays with extent 1. A sum of `I32` is `I32`, and wraps.
    #[track_caller]
    pub fn sum(self, axis: isize) -> Self {
        self.reduce(Reduction::Sum, axis)
    }

    /// The largest value along `axis`, which stays with extent 1. NaN wins.
    #[track_caller]
    pub fn max(self, axis: isize) -> Self {
        self.reduce(Reduction::Max, axis)
    }

    /// The running sum along `axis`, each element included. For `I32` it is `I32`, and wraps.
    #[track_caller]
    pub fn cumsum(self, axis: isize) -> Self {
        self.graph.composite("cumsum", || {
            Ok(self.transpose(axis, -1).row_op(Op::Cumsum).transpose(axis, -1))
        })
    }

    /// The `I32` positions that put each row of floats or integers in ascending order.
    ///
    /// The lower position is first on a tie, and NaN counts as the largest value.
    #[track_caller]
    pub fn argsort(self) -> Self {
        self.row_op(Op::Argsort { descending: false })
    }

    /// Like [`argsort`](Self::argsort), with the largest value first.
    #[track_caller]
    pub fn argsort_descending(self) -> Self {
        self.row_op(Op::Argsort { descending: true })
    }

    /// `x / sqrt(mean(x²) + eps)` along the last axis. A learned gain is a following `*`.
    #[track_caller]
    pub fn rms_norm(self, eps: f32) -> Self {
        self.row_op(Op::Norm { kind: NormKind::Rms, eps: Real::new(eps) })
    }

    /// `(x - mean) / sqrt(variance + eps)` along the last axis, without gain or bias.
    #[track_caller]
    pub fn layer_norm(self, eps: f32) -> Self {
        self.row_op(Op::Norm { kind: NormKind::Layer, eps: Real::new(eps) })
    }

    /// The softmax along the last axis. A row that is all `-inf` gives zeros.
    #[track_caller]
    pub fn softmax(self) -> Self {
        self.row_op(Op::Softmax)
    }

    /// The `k` largest values of each row, largest first, and their `I32` positions.
    ///
    /// The lower position wins a tie, and NaN counts as the largest value.
    #[track_caller]
    pub fn top_k(self, k: usize) -> (Self, Self) {
        let values = self.graph.build("top_k", |at| {
            let x = self.operand()?.float_rows()?;
            require!((1..=x.shape().row_len()).contains(&k), "cannot take {k} of {}", x.shape());
            let values = x.f32_with_row_len(k);
            let positions = ValueType { dtype: DType::I32, ..values.clone() };
            let op = Op::TopK { k, routing: Routing::default() };
            let mut node = Node::new(op, vec![(Role::X, x)], values, at);
            node.outputs.push(positions);
            self.graph.push(node)
        });
        let positions = self.graph.build("top_k", |_| {
            let Operand { value, layout, .. } = values.operand()?;
            Ok(Operand { value: Value { output: 1, ..value }, dtype: DType::I32, layout })
        });
        (values, positions)
    }

    /// Rotates the first `n` pairs of each row by given angles, and copies the rest.
    ///
    /// `cosines` and `sines` are `(..., n)`, and broadcast over the leading axes. Pair `(u, v)`
    /// becomes `(u cos - v sin, u sin + v cos)`. [`rope`](Self::rope) derives them from positions.
    #[track_caller]
    pub fn rotate_pairs(self, cosines: Self, sines: Self, pairing: Pairing) -> Self {
        self.graph.build("rope", |at| {
            let x = self.operand()?.float_rows()?;
            let cosines = self.graph.operand(cosines)?.floats("the cosines")?;
            let sines = self.graph.operand(sines)?.floats("the sines")?;
            let (len, pairs) = (x.shape().row_len(), cosines.shape().row_len());
            require!(2 * pairs <= len, "rows of {} do not hold {pairs} pairs", x.shape());
            let table = x.shape().with_row_len(pairs);
            let output = x.f32_with_row_len(len);
            let inputs = vec![
                (Role::X, x),
                (Role::Cosines, cosines.broadcast(&table)?),
                (Role::Sines, sines.broadcast(&table)?),
            ];
            self.graph.push(Node::new(Op::Rope { pairing, norm: None }, inputs, output, at))
        })
    }
}
