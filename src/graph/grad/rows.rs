//! The gradients of ops that work on one row at a time.

use super::{Backward, widened};
use crate::graph::ir::{NormKind, Role};
use crate::graph::{Checked, Pairing, Tensor};

pub(super) fn sum(step: &mut Backward<'_, '_>) -> Checked<()> {
    step.give(Role::X, |step| Ok(step.dy()))
}

/// Equal maxima share the gradient, as in PyTorch's `amax`.
pub(super) fn max(step: &mut Backward<'_, '_>) -> Checked<()> {
    step.give(Role::X, |step| {
        let is_largest = step.input(Role::X).equals(step.output(0));
        Ok(is_largest * (step.dy() / is_largest.sum(-1)))
    })
}

/// A running sum from the other end.
pub(super) fn cumsum(step: &mut Backward<'_, '_>) -> Checked<()> {
    step.give(Role::X, |step| {
        let len = step.node.output().shape.row_len();
        let reversed = -step.graph().arange(len) + (len - 1) as i32;
        Ok(step.dy().take(-1, reversed).cumsum(-1).take(-1, reversed))
    })
}

fn centered(rows: Tensor<'_>) -> Tensor<'_> {
    rows - rows.mean(-1)
}

/// Only the input is read, so the forward norm can still be fused into its readers.
pub(super) fn norm(step: &mut Backward<'_, '_>, kind: NormKind, eps: f32) -> Checked<()> {
    step.give(Role::X, |step| {
        let (mut x, mut dy) = (widened(step.input(Role::X)), step.dy());
        if kind == NormKind::Layer {
            // The second time takes out the first mean's rounding error, as the forward pass does.
            (x, dy) = (centered(centered(x)), centered(dy));
        }
        let scale = ((x * x).mean(-1) + eps).rsqrt();
        Ok((dy - x * ((x * dy).mean(-1) * scale * scale)) * scale)
    })
}

pub(super) fn softmax(step: &mut Backward<'_, '_>) -> Checked<()> {
    step.give(Role::X, |step| {
        let (y, dy) = (step.output(0), step.dy());
        Ok(y * (dy - (y * dy).sum(-1)))
    })
}

pub(super) fn top_k(step: &mut Backward<'_, '_>) -> Checked<()> {
    step.give(Role::X, |step| {
        let (shape, k) = (step.node[Role::X].shape(), step.node.output().shape.row_len());
        let [dy, positions] = [step.dy(), step.output(1)].map(|it| it.reshape([shape.rows(), k]));
        Ok(dy.batched_index_add(positions, shape.row_len())?.reshape(shape))
    })
}

/// The opposite rotation.
pub(super) fn rope<'g>(step: &mut Backward<'_, 'g>, pairing: Pairing) -> Checked<()> {
    let pairs = step.node[Role::Cosines].shape().row_len();
    step.give(Role::X, |step| {
        let sines = -step.distinct_input(Role::Sines);
        Ok(step.dy().rotate_pairs(step.input(Role::Cosines), sines, pairing))
    })?;

    let halves = |rows: Tensor<'g>| match pairing {
        Pairing::Adjacent => {
            (rows.slice_by(-1, ..2 * pairs, 2), rows.slice_by(-1, 1..2 * pairs, 2))
        }
        Pairing::Halves => (rows.slice(-1, ..pairs), rows.slice(-1, pairs..2 * pairs)),
    };
    for role in [Role::Cosines, Role::Sines] {
        step.give(role, |step| {
            let ((u, v), (du, dv)) = (halves(step.input(Role::X)), halves(step.dy()));
            Ok(if role == Role::Cosines { du * u + dv * v } else { dv * u - du * v })
        })?;
    }
    Ok(())
}
