//! The gradient that a custom op brought.

use super::{Backward, widened};
use crate::graph::custom::Custom;
use crate::graph::ir::Role;
use crate::graph::{Checked, require};

pub(super) fn custom(step: &mut Backward<'_, '_>, custom: &Custom) -> Checked<()> {
    let op = format!("{} at {}", custom.name, step.node.location);
    let build = custom.gradient.as_ref();
    let build = build.ok_or_else(|| format!("{op} has no gradient; see `CustomOp::gradient`"))?;
    let roles = || (0..).map(Role::Part).zip(&custom.input_names);
    let inputs: Vec<_> = roles().map(|(role, _)| step.input(role)).collect();
    let gradients = build(&inputs, step.output(0), step.dy());
    let (given, wanted) = (gradients.len(), inputs.len());
    require!(given == wanted, "{op} gave {given} gradients for {wanted} inputs");
    for ((role, name), gradient) in roles().zip(gradients) {
        step.give(role, |step| {
            let gradient = gradient.ok_or_else(|| format!("{op} has no gradient for {name:?}"))?;
            let operand = step.graph().operand(gradient)?;
            let (has, wanted) = (operand.shape(), step.node[role].shape());
            require!(has == wanted, "{op} gave {name:?} a gradient of {has}, not {wanted}");
            Ok(widened(gradient))
        })?;
    }
    Ok(())
}
