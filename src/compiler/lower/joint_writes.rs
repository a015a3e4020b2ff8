//! Consecutive elementwise writes of state share a dispatch if that spares a read, as the moments
//! and the weights of an optimizer do.
//!
//! This is no rule of `passes`, because there a node makes a new version of only one tensor.

use super::expression::numbered;
use super::lowerer::Lowerer;
use crate::compiler::fused::Node;
use crate::dtype::DType;
use crate::graph::expr::{MAX_STEPS, Step, StepId};
use crate::graph::ir::{Operand, Role};

pub(crate) const RULE: &str = "joint_writes";

impl Lowerer<'_> {
    /// Whether the node stores floats as they are, each made of the same element of its arguments.
    fn is_plain_write(&self, node: &Node) -> bool {
        let is_plain = |(role, operand): &(Role, Operand)| {
            !self.must_split(operand)
                && match role {
                    Role::Destination | Role::EarlierDestination(_) => operand.dtype == DType::F32,
                    Role::Arg(_) => !operand.dtype.is_quantized(),
                    _ => false,
                }
        };
        let is_integer = |leaf: &Step| match *leaf {
            Step::Arg(number) => node[Role::Arg(number)].dtype.is_integer(),
            _ => unreachable!("a plain write reads only arguments"),
        };
        node.op.is_elementwise()
            && node.writes_state()
            && node.inputs.iter().all(is_plain)
            && node.op.epilogue.total_lens().next().is_none()
            && node.op.epilogue.integer_steps(is_integer).last() == Some(&false)
    }

    fn share_memory(&self, a: &Operand, b: &Operand) -> bool {
        self.storage[a.value.node] == self.storage[b.value.node] && a.value.output == b.value.output
    }

    /// One node that does the work of both, if that is legal and reads less.
    pub(super) fn joined(&self, earlier: &Node, later: &Node) -> Option<Node> {
        let are_alike = self.is_plain_write(earlier)
            && self.is_plain_write(later)
            && earlier.output().shape.elements() == later.output().shape.elements();
        let is_clobbered =
            |(_, used): &(_, Operand)| self.share_memory(used, &later[Role::Destination]);
        (are_alike && !earlier.inputs.iter().any(is_clobbered)).then_some(())?;

        let mut node = earlier.clone();
        let destination = numbered(earlier, Role::EarlierDestination).len() as u8;
        node.op.epilogue.push(Step::Store { destination, of: earlier.op.epilogue.last() });
        node.set_input(Role::EarlierDestination(destination), earlier[Role::Destination].clone());

        let (mut values, mut spares_a_read) = (Vec::new(), false);
        for arg in numbered(later, Role::Arg) {
            let known = self.step_with_value(&node, arg)?;
            spares_a_read |= known.is_some() && !arg.layout.may_overlap();
            values.push(known.unwrap_or_else(|| {
                let number = numbered(&node, Role::Arg).len() as u8;
                node.set_input(Role::Arg(number), arg.clone());
                node.op.epilogue.push(Step::Arg(number))
            }));
        }
        let last = node.op.epilogue.inline(&later.op.epilogue, |_, leaf| match *leaf {
            Step::Arg(number) => values[usize::from(number)],
            _ => unreachable!("a plain write reads only arguments"),
        });
        if last != node.op.epilogue.last() {
            node.op.epilogue.push(Step::Cast(DType::F32, last));
        }
        node.set_input(Role::Destination, later[Role::Destination].clone());
        node.op.rules.extend(later.op.rules.iter().chain([&RULE]));
        node.op.rules.sort_unstable();
        node.op.rules.dedup();
        let fits = node.inputs.len() <= self.limits.max_bindings as usize
            && node.op.epilogue.steps.len() <= MAX_STEPS;
        (spares_a_read && fits).then_some(node)
    }

    /// The step at which `node` already has the elements of `arg`, if any. The outer `None` means
    /// that it writes them, but in another order, so that they belong to other threads.
    fn step_with_value(&self, node: &Node, arg: &Operand) -> Option<Option<StepId>> {
        let mut found = None;
        for (id, step) in (0..).zip(&node.op.epilogue.steps) {
            let (role, writes) = match *step {
                Step::Arg(number) => (Role::Arg(number), false),
                Step::Store { destination, .. } => (Role::EarlierDestination(destination), true),
                _ => continue,
            };
            match (self.share_memory(&node[role], arg), node[role].layout.same_order(&arg.layout)) {
                (true, true) => found = Some(id),
                (true, false) if writes => return None,
                _ => {}
            }
        }
        Some(found)
    }
}
