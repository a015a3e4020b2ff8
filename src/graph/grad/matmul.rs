//! The gradients of matrix products.

use super::Backward;
use crate::dtype::DType;
use crate::graph::ir::Role;
use crate::graph::{Checked, Tensor};

/// A matrix with this many rows, that meets as many, is read often enough to pay for a packed copy.
const WORTH_PACKING: usize = 64;

pub(super) fn product<'g>(step: &mut Backward<'_, 'g>) -> Checked<()> {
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

pub(super) fn experts<'g>(step: &mut Backward<'_, 'g>) -> Checked<()> {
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
