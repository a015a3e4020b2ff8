//! The gradients of a convolution, which are convolutions.

use super::Backward;
use crate::graph::Checked;
use crate::graph::ir::{Role, Sweep};

pub(super) fn conv(step: &mut Backward<'_, '_>, sweeps: [Sweep; 3]) -> Checked<()> {
    let spatial = |role: Role| [3, 4, 5].map(|axis| step.node[role].shape()[axis]);
    let (extents, taps) = (spatial(Role::X), spatial(Role::Weight));
    step.give(Role::X, |step| {
        step.dy().grouped_conv_transpose(step.input(Role::Weight), sweeps, extents)
    })?;
    // The samples become the channels that are summed, and the outputs the taps.
    step.give(Role::Weight, |step| {
        let exchange = |it: Sweep| Sweep { stride: it.dilation, dilation: it.stride, ..it };
        let (x, dy) = (step.input(Role::X).transpose(0, 2), step.dy().permute([1, 2, 0, 3, 4, 5]));
        Ok(x.grouped_conv(dy, sweeps.map(exchange), taps).permute([1, 2, 0, 3, 4, 5]))
    })
}
