//! A sort of which only the first few places are read is a `TopK`, as in ggml's routers.
//!
//! This changes how the readers view the positions, so it comes before the rewrite engine.

use std::collections::HashMap;

use super::engine::erase;
use crate::dtype::DType;
use crate::graph::expr::Expr;
use crate::graph::ir::{Ir, Node, NodeId, Op, Operand, Role, Routing, Value, ValueType};
use crate::graph::layout::Layout;

pub(super) const RULE: &str = "argsort_top_k";

/// Returns how many sorts it replaced.
pub(super) fn select_instead_of_sorting(ir: &mut Ir) -> usize {
    let is_selection = |node: &Node| matches!(node.op, Op::TopK { .. } | Op::Argsort { .. });
    if !ir.nodes.iter().any(is_selection) {
        return 0;
    }
    let counts = places_read(ir);
    let mut equal: HashMap<Value, Value> = HashMap::new();
    for id in 0..ir.nodes.len() {
        let (earlier, rest) = ir.nodes.split_at_mut(id);
        let node = &mut rest[0];
        for (_, operand) in &mut node.inputs {
            if let Some(&k) = counts.get(&operand.value.node) {
                let sorted = earlier[operand.value.node][Role::X].shape();
                let layout = regrouped(&operand.layout, sorted.rows(), sorted.row_len(), k);
                operand.layout = layout.expect("places_read has tried it");
                operand.value.output = 1;
            }
            operand.value = *equal.get(&operand.value).unwrap_or(&operand.value);
        }
        if let Some(&k) = counts.get(&id) {
            let shape = node.output().shape.with_row_len(k);
            node.fusions.push(RULE);
            node.op = Op::TopK { k, routing: Routing::default() };
            node.outputs = [DType::F32, DType::I32]
                .map(|dtype| ValueType { dtype, shape: shape.clone() })
                .into_iter()
                .collect();
        }
        equal.extend(selected(earlier, node).map(|value| (Value::first(id), value)));
    }
    for output in 0..ir.outputs.len() {
        let value = ir.outputs[output].1;
        let is_alike = |other: &&Value| ir.value_type(**other) == ir.value_type(value);
        ir.outputs[output].1 = *equal.get(&value).filter(is_alike).unwrap_or(&value);
    }
    // Only an output of another shape still needs such a node.
    ir.outputs.iter().for_each(|(_, value)| _ = equal.remove(value));
    equal.keys().for_each(|value| erase(&mut ir.nodes[value.node]));
    counts.len()
}

/// For each descending sort of floats that is worth replacing, how many places of a row are read.
fn places_read(ir: &Ir) -> HashMap<NodeId, usize> {
    let is_candidate = |id: &NodeId| {
        let node = &ir.nodes[*id];
        node.op == Op::Argsort { descending: true } && node[Role::X].dtype.is_float()
    };
    let operands = || ir.nodes.iter().flat_map(|node| &node.inputs).map(|(_, operand)| operand);
    let views = || operands().filter(|view| is_candidate(&view.value.node));
    let rows_of =
        |id: NodeId| (ir.nodes[id].output().shape.rows(), ir.nodes[id].output().shape.row_len());

    let mut counts: HashMap<NodeId, usize> = HashMap::new();
    for view in views() {
        let (rows, len) = rows_of(view.value.node);
        let places = view.layout.through(&Layout::from_axes([(rows, 0), (len, 1)], 0));
        let count = counts.entry(view.value.node).or_default();
        *count = places.map_or(len, |places| places.span().end).max(*count);
    }
    for view in views() {
        let (id, (rows, len)) = (view.value.node, rows_of(view.value.node));
        let fits = |&k: &usize| k < len && regrouped(&view.layout, rows, len, k).is_some();
        if !counts.get(&id).is_some_and(fits) {
            counts.remove(&id);
        }
    }
    ir.outputs.iter().for_each(|(_, value)| _ = counts.remove(&value.node));
    counts
}

/// The same view of `rows` rows of `len`, once they are cut to `k`.
fn regrouped(view: &Layout, rows: usize, len: usize, k: usize) -> Option<Layout> {
    view.through(&Layout::from_axes([(rows, k), (len, 1)], 0))?.reshape(&view.shape)
}

/// The output of a `TopK` that has the elements of `node` already: if that copies it, or looks the
/// selected values up again.
fn selected(earlier: &[Node], node: &Node) -> Option<Value> {
    let top_of = |operand: &Operand| {
        let top = &earlier[operand.value.node];
        let is_whole = operand.layout.is_contiguous()
            && operand.shape().elements() == top.output().shape.elements();
        (matches!(top.op, Op::TopK { .. }) && is_whole).then_some(top)
    };
    match node.op {
        Op::Map if node.expr == Expr::copy() && !node.writes_state() => {
            let copied = &node[Role::Arg(0)];
            top_of(copied).filter(|_| copied.dtype == node.output().dtype).map(|_| copied.value)
        }
        Op::Gather => {
            let (table, ids) = (&node[Role::X], &node[Role::Ids]);
            let ranked = &top_of(ids)?[Role::X];
            let is_same = table.value == ranked.value
                && table.layout.same_order(&ranked.layout)
                && table.shape()[..2] == [ranked.shape().rows(), ranked.shape().row_len()];
            is_same.then_some(Value::first(ids.value.node))
        }
        _ => None,
    }
}
