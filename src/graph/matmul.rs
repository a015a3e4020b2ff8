//! Matrix products.

use super::ir::{Node, Op, Operand, Role, ValueType};
use super::{Checked, Tensor, require};
use crate::dtype::{DType, Shape};

const PRODUCT: Op = Op::Matmul { norm: None, rope: None };

fn check_depth(x: &Operand, weight: &Operand) -> Checked<()> {
    let (a, b) = (x.shape(), weight.shape());
    require!(!a.is_empty() && b.len() >= 2, "{a} and the matrix {b} have too few axes");
    require!(a.last() == b.last(), "the rows of {a} and of the matrix {b} differ in length");
    Ok(())
}

impl Tensor<'_> {
    /// `self @ weight.T`: `(..., K)` and a float or quantized weight `(M, K)` give `(..., M)`.
    ///
    /// A weight `(B..., M, K)` is a batch of matrices, which broadcasts against `(B..., N, K)`.
    #[track_caller]
    pub fn linear(self, weight: Self) -> Self {
        self.product("linear", weight)
    }

    /// `self @ other`: `(..., N, K)` and `(..., K, M)` give `(..., N, M)`, with the leading axes
    /// broadcast. For a quantized matrix use [`linear`](Self::linear).
    #[track_caller]
    pub fn matmul(self, other: Self) -> Self {
        let transposed = self.graph.build("matmul", |_| {
            let (a, b) = (self.shape(), self.graph.operand(other)?.floats("the right operand")?);
            let rank = b.shape().len();
            require!(
                rank >= 2 && a.last() == Some(&b.shape()[rank - 2]),
                "cannot multiply {a} by {}",
                b.shape()
            );
            let order: Vec<usize> = (0..rank - 2).chain([rank - 1, rank - 2]).collect();
            b.viewed(b.layout.permute(&order))
        });
        self.product("matmul", transposed)
    }

    #[track_caller]
    fn product(self, name: &'static str, weight: Self) -> Self {
        self.graph.build(name, |at| {
            let mut x = self.operand()?.floats("the left operand")?;
            let mut weight = self.graph.operand(weight)?.floats_or_blocks("the matrix")?;
            check_depth(&x, &weight)?;
            let (a, b) = (x.shape().clone(), weight.shape().clone());
            if b.len() > 2 {
                require!(a.len() >= 2, "{a} has too few axes for the batch of matrices {b}");
                let batch_of = |shape: &Shape| Shape::from(&shape[..shape.len() - 2]);
                let batch = batch_of(&a).broadcast(&batch_of(&b));
                let batch = batch.ok_or_else(|| format!("the batches of {a} and {b} differ"))?;
                let batched = |shape: &Shape| -> Shape {
                    batch.iter().chain(&shape[shape.len() - 2..]).copied().collect()
                };
                (x, weight) = (x.broadcast(&batched(&a))?, weight.broadcast(&batched(&b))?);
            }
            let shape = x.shape().with_row_len(b[b.len() - 2]);
            let inputs = vec![(Role::X, x), (Role::Weight, weight)];
            self.graph.push(Node::new(PRODUCT, inputs, ValueType { dtype: DType::F32, shape }, at))
        })
    }

    /// [`linear`](Self::linear) with a matrix chosen for each row: `experts (E, M, K)` and `I32`
    /// `ids (T, k)` give `(T, k, M)`.
    ///
    /// This tensor is `(T, 1, K)` if a token's experts share their input, or `(T, k, K)`. A
    /// negative id gives zeros, and one past the end fails the run.
    #[track_caller]
    pub fn expert_linear(self, experts: Self, ids: Self) -> Self {
        let products = self.graph.build("expert_linear", |at| {
            let x = self.operand()?.floats("the input")?;
            let experts = self.graph.operand(experts)?.floats_or_blocks("the experts")?;
            let ids = self.graph.operand(ids)?.integers("the ids")?;
            let [x_tokens, x_slots, _] = x.extents("the input")?;
            let [_, rows, _] = experts.extents("the experts")?;
            let [tokens, slots] = ids.extents("the ids")?;
            check_depth(&x, &experts)?;
            require!(
                x_tokens == tokens && (x_slots == 1 || x_slots == slots),
                "the input {} does not match the ids {}",
                x.shape(),
                ids.shape()
            );
            let output = ValueType { dtype: DType::F32, shape: [tokens, slots, rows].into() };
            let inputs = vec![(Role::X, x), (Role::Weight, experts), (Role::Ids, ids)];
            self.graph.push(Node::new(PRODUCT, inputs, output, at))
        });
        ids.check_below("expert_linear", experts.extent(0));
        products
    }
}
