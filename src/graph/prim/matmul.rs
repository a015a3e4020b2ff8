//! Matrix products.

use super::cut::{Cut, Cutter, Join};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::{DType, Shape};
use crate::graph::grad::Backward;
use crate::graph::ir::Role;
use crate::graph::{Checked, Tensor, require};

/// `X (..., K)` and `Weight (M, K)` give `(..., M)`; `X (B..., N, K)` and `Weight (B..., M, K)` give
/// `(B..., N, M)`. With `Ids (T, k)`, `X (T, 1 or k, K)` and `Weight (E, M, K)` give `(T, k, M)`, and
/// zeros for an id out of range.
pub(crate) struct Matmul;

impl Primitive for Matmul {
    fn name(&self) -> &'static str {
        "matmul"
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        let x = operands.take(Role::X, Kind::Floats)?.shape();
        let weight = operands.take(Role::Weight, Kind::Encoded)?.shape();
        let ([.., x_depth], [batch @ .., rows, depth]) = (&x[..], &weight[..]) else {
            return Err(format!("{x} and the matrix {weight} have too few axes"));
        };
        require!(x_depth == depth, "the rows of {x} and of the matrix {weight} differ in length");
        operands.allow_empty();
        if operands.peek(Role::Ids).is_none() {
            let has_batch = batch.is_empty() || x.len() == weight.len() && x.starts_with(batch);
            require!(has_batch, "the batches of {x} and {weight} differ");
            return gives(DType::F32, x.with_row_len(*rows));
        }
        require!(batch.len() == 1, "the experts must have 3 axes, not the shape {weight}");
        let ids @ [tokens, slots] = operands.extents(Role::Ids, Kind::Ints)?;
        let has_slots = [1, slots].iter().any(|&slots| x[..] == [tokens, slots, *depth]);
        require!(has_slots, "the input {x} does not match the ids {}", Shape::from(ids));
        gives(DType::F32, [tokens, slots, *rows])
    }

    fn cuts(&self, node: Cutter<'_>) -> Vec<Cut> {
        use Role::{Destination, Ids, Weight, X};
        let (rows, last) = (node.shape(Weight).len() - 2, node.rank - 1);
        let mut cuts = vec![
            Cut::along([(Weight, rows), (Destination, last)]),
            Cut::along([(Weight, rows + 1), (X, last)]).joined_by(Join::Sum),
        ];
        if node.has(Ids) {
            let own_input = (node.shape(X)[1] > 1).then_some((X, 1));
            cuts.extend([
                node.all_but(&[Weight], 0),
                Cut::along([(Weight, 0)]).indexed_by(Ids).joined_by(Join::Sum),
                Cut::along([(Ids, 1), (Destination, 1)].into_iter().chain(own_input)),
            ]);
        } else {
            cuts.extend((0..rows).map(|axis| node.all_but(&[], axis)));
            cuts.extend((rows..last).map(|axis| node.all_but(&[Weight], axis)));
        }
        cuts
    }

    fn fusion(&self) -> Fusion {
        Fusion::Epilogue
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        if step.node.has(Role::Ids) { gradient_of_experts(step) } else { gradient_of_product(step) }
    }
}

impl Tensor<'_> {
    /// `self @ weight.T`: `(..., K)` and a float or quantized weight `(M, K)` give `(..., M)`.
    ///
    /// A weight `(B..., M, K)` is a batch of matrices, which broadcasts against `(B..., N, K)`.
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let (x, weight) = (g.input("x", DType::F32, [5, 64]), g.input("w", DType::Q8_0, [16, 64]));
    /// assert_eq!(x.linear(weight).shape()[..], [5, 16]);
    /// ```
    #[track_caller]
    pub fn linear(self, weight: Self) -> Self {
        self.product("linear", weight)
    }

    /// `self @ other`: `(..., N, K)` and `(..., K, M)` give `(..., N, M)`, with the leading axes
    /// broadcast. For a quantized matrix use [`linear`](Self::linear).
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let x = g.input("x", DType::F32, [2, 3, 4]);
    /// assert_eq!(x.matmul(x.transpose(1, 2)).shape()[..], [2, 3, 3]);
    /// ```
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
            let mut inputs = self.graph.operands(&[(Role::X, self), (Role::Weight, weight)])?;
            let shapes = [inputs[0].1.shape(), inputs[1].1.shape()];
            if let Some(batch) = Shape::common_batch(&shapes, 2).filter(|_| shapes[1].len() > 2) {
                for (_, x) in &mut inputs {
                    *x = x.broadcast(&[&batch[..], &x.shape().last_axes::<2>()].concat().into())?;
                }
            }
            self.graph.add(Matmul, inputs, at)
        })
    }

    /// [`linear`](Self::linear) with a matrix chosen for each row: `experts (E, M, K)` and integer
    /// `ids (T, k)` give `(T, k, M)`.
    ///
    /// This tensor is `(T, 1, K)` if a token's experts share their input, or `(T, k, K)`. A
    /// negative id gives zeros, and one past the end fails the run.
    #[track_caller]
    pub fn expert_linear(self, experts: Self, ids: Self) -> Self {
        let inputs = [(Role::X, self), (Role::Weight, experts), (Role::Ids, ids.to_ids())];
        let products = self
            .graph
            .build("expert_linear", |at| self.graph.add(Matmul, self.graph.operands(&inputs)?, at));
        ids.check_below("expert_linear", experts.extent(0));
        products
    }
}

/// A matrix with this many rows, that meets as many, is read often enough to pay for a packed copy.
const WORTH_PACKING: usize = 64;

fn gradient_of_product<'g>(step: &mut Backward<'_, 'g>) -> Checked<()> {
    let (x, weight) = (step.node[Role::X].shape(), step.node[Role::Weight].shape());
    let batches = weight.elements() / weight[weight.len() - 2] / weight.row_len();
    let tokens = x.rows() / batches;
    step.give(Role::X, |step| {
        let (weight, scales) = transposed_weight(step, tokens);
        let by_output = |scales: Tensor<'g>| match scales.shape()[..] {
            [outputs, _] => scales.reshape([outputs]),
            _ => scales.transpose(-1, -2),
        };
        Ok(scales.map_or(step.dy(), |scales| step.dy() * by_output(scales)).linear(weight))
    })?;
    step.give(Role::Weight, |step| {
        let [x, dy] = [step.input(Role::X), step.dy()].map(|rows| match weight.len() {
            2 => rows.reshape([tokens, rows.shape().row_len()]),
            _ => rows,
        });
        Ok(dy.transpose(-1, -2).linear(transposed(x, dy.shape().row_len())))
    })
}

fn gradient_of_experts<'g>(step: &mut Backward<'_, 'g>) -> Checked<()> {
    let ids = step.input(Role::Ids);
    let ([tokens, slots], shape) = (ids.dims("the ids")?, step.node[Role::Weight].shape());
    let (choices, [experts, outputs, depth]) = (tokens * slots, [shape[0], shape[1], shape[2]]);
    step.give(Role::X, |step| {
        let (weight, scales) = transposed_weight(step, choices / experts);
        let chosen = |scales: Tensor<'g>| {
            scales.broadcast_to([experts, outputs, 1]).reshape([experts, outputs]).get_rows(ids)
        };
        let dx = scales.map_or(step.dy(), |it| step.dy() * chosen(it)).expert_linear(weight, ids);
        Ok(if step.node[Role::X].shape()[1] == slots { dx } else { dx.sum(1) })
    })?;
    step.give(Role::Weight, |step| {
        let x = step.input(Role::X).broadcast_to([tokens, slots, depth]).reshape([choices, depth]);
        let expert = step.graph().arange(experts).reshape([experts, 1, 1]);
        let dy = step.dy().reshape([choices, outputs]).transpose(0, 1);
        let own_dy = expert.equals(ids.reshape([choices])).select(dy, 0.0);
        Ok(own_dy.linear(transposed(x, experts * outputs)))
    })
}

/// Blocks run along rows, so quantized weights are decoded first. F16 keeps them on the fast tiles.
/// Rows that F16 cannot hold are divided by their scales `(..., M, 1)`, which come second.
fn transposed_weight<'g>(
    step: &Backward<'_, 'g>,
    tokens: usize,
) -> (Tensor<'g>, Option<Tensor<'g>>) {
    let shape = step.node[Role::Weight].shape();
    let weight = step.distinct_input(Role::Weight);
    let scales =
        weight.dtype().is_quantized().then(|| (weight.abs().max(-1) / 32768.0).maximum(1.0));
    let scaled = scales.map_or(weight, |scales| weight / scales);
    let weight = if weight.dtype().is_encoded() { scaled.cast(DType::F16) } else { weight };
    let matrices =
        [&weight.shape()[..weight.shape().len().saturating_sub(2)], &shape[shape.len() - 2..]];
    (transposed(weight.broadcast_to(matrices.concat()), tokens), scales)
}

/// The transpose of a matrix that will meet this many rows. Kernels load packed rows much faster.
fn transposed(matrix: Tensor<'_>, tokens: usize) -> Tensor<'_> {
    let (rows, view) = (matrix.shape().row_len(), matrix.transpose(-1, -2));
    let is_strided = view.operand().is_ok_and(|it| it.layout.strides.last() > Some(&1));
    if is_strided && rows.min(tokens) >= WORTH_PACKING { view.contiguous() } else { view }
}
