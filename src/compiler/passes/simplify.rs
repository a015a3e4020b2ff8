//! Removal of dead nodes and common subexpressions.

use std::collections::HashMap;

use foldhash::fast::RandomState;

use crate::graph::ir::{Ir, Node, NodeId, Op};

/// Merges equal nodes and drops those that reach no output and no state write. Inputs and state
/// stay, because the host may name them.
pub(crate) fn simplify(ir: Ir) -> Ir {
    remove_dead(merge_equal(ir))
}

fn renumber_inputs(node: &mut Node, new_ids: &[NodeId]) {
    for (_, operand) in &mut node.inputs {
        operand.value.node = new_ids[operand.value.node];
    }
}

fn renumber_outputs(ir: &mut Ir, new_ids: &[NodeId]) {
    for (_, value) in &mut ir.outputs {
        value.node = new_ids[value.node];
    }
}

/// Reads of state name a version, and no two writes replace the same one. So equal nodes have
/// equal values here too.
fn merge_equal(mut ir: Ir) -> Ir {
    let mut first_equal: Vec<NodeId> = Vec::with_capacity(ir.nodes.len());
    let mut seen = HashMap::with_capacity_and_hasher(ir.nodes.len(), RandomState::default());
    for (id, node) in ir.nodes.iter_mut().enumerate() {
        renumber_inputs(node, &first_equal);
        let Node { op, inputs, expr, outputs, .. } = &*node;
        first_equal.push(*seen.entry((op, inputs, expr, outputs)).or_insert(id));
    }
    renumber_outputs(&mut ir, &first_equal);
    ir
}

pub(super) fn remove_dead(mut ir: Ir) -> Ir {
    let is_root =
        |node: &Node| node.writes_state() || matches!(node.op, Op::Input(_) | Op::State(_));
    let mut is_live: Vec<bool> = ir.nodes.iter().map(is_root).collect();
    for (_, value) in &ir.outputs {
        is_live[value.node] = true;
    }
    for (id, node) in ir.nodes.iter().enumerate().rev() {
        if is_live[id] {
            node.inputs.iter().for_each(|(_, operand)| is_live[operand.value.node] = true);
        }
    }

    let (mut new_ids, mut kept) = (Vec::with_capacity(is_live.len()), 0);
    ir.nodes.retain_mut(|node| {
        let is_live = is_live[new_ids.len()];
        new_ids.push(kept);
        kept += usize::from(is_live);
        renumber_inputs(node, &new_ids);
        is_live
    });
    renumber_outputs(&mut ir, &new_ids);
    ir
}
