//! A sort of which only the first few places are read is a `TopK`, as in ggml's routers.
//!
//! This changes how the readers view the positions, so it comes before the rewrite engine.

use crate::compiler::fused::{Ir, Node};
use crate::dtype::{DType, Shape};
use crate::graph::expr::Expr;
use crate::graph::ir::{NodeId, Operand, Role, Value, ValueType};
use crate::graph::layout::Layout;
use crate::graph::prim::{Argsort, Op, TopK};

pub(super) const RULE: &str = "argsort_top_k";

/// Returns how many sorts it replaced.
pub(super) fn select_instead_of_sorting(ir: &mut Ir) -> usize {
    let is_selection = |node: &Node| matches!(node.op.core, Some(Op::TopK(_) | Op::Argsort(_)));
    if !ir.nodes().any(|(_, node)| is_selection(node)) {
        return 0;
    }
    let sorts: Vec<_> = ir.nodes().filter_map(|(id, _)| Some((id, places_read(ir, id)?))).collect();
    for &(id, k) in &sorts {
        let (sorted, positions) = (ir[id].output().shape.clone(), Value::first(id));
        for reader in ir.readers(positions).collect::<Vec<_>>() {
            ir.edit(reader, |node| {
                for (_, view) in node.inputs.iter_mut().filter(|(_, it)| it.value == positions) {
                    view.layout = regrouped(&view.layout, &sorted, k).expect("it has been tried");
                    view.value.output = 1;
                }
            });
        }
        ir.edit(id, |node| {
            node.op.core = Some(TopK { k }.into());
            node.op.rules.push(RULE);
            let of = |dtype| ValueType::new(dtype, sorted.with_row_len(k));
            node.outputs = [DType::F32, DType::I32].into_iter().map(of).collect();
        });
    }
    for id in 0..ir.id_bound() {
        let Some(equal) = ir.get(id).and_then(|node| selected(ir, node)) else { continue };
        // An output must keep its shape.
        let (value, outputs) = (Value::first(id), ir.outputs.clone());
        ir.redirect(value, equal);
        if ir.value_type(value) != ir.value_type(equal) {
            ir.outputs = outputs;
        }
        if ir.outputs.iter().all(|(_, output)| *output != value) {
            ir.discard(id);
        }
    }
    sorts.len()
}

/// How many places of each row are read, if this is a descending sort of floats that is worth
/// replacing.
fn places_read(ir: &Ir, id: NodeId) -> Option<usize> {
    let (sort, positions) = (&ir[id], Value::first(id));
    let is_candidate = sort.op.is(&Argsort { descending: true }.into())
        && sort[Role::X].dtype.is_float()
        && ir.outputs.iter().all(|(_, output)| *output != positions);
    is_candidate.then_some(())?;
    let operands = || ir.readers(positions).flat_map(|reader| &ir[reader].inputs);
    let views = || operands().filter(|(_, it)| it.value == positions).map(|(_, it)| &it.layout);
    let (sorted, len) = (&sort.output().shape, sort.output().shape.row_len());
    let places = Layout::from_axes([(sorted.rows(), 0), (len, 1)], 0);
    let k = views().map(|view| view.through(&places).map_or(len, |it| it.span().end)).max()?;
    (k < len && views().all(|view| regrouped(view, sorted, k).is_some())).then_some(k)
}

/// The same view of the positions, once their rows are cut to `k`.
fn regrouped(view: &Layout, sorted: &Shape, k: usize) -> Option<Layout> {
    view.through(&Layout::from_axes([(sorted.rows(), k), (sorted.row_len(), 1)], 0))?
        .reshape(&view.shape)
}

/// The output of a `TopK` that has the elements of `node` already: if that copies it, or looks the
/// selected values up again.
fn selected(ir: &Ir, node: &Node) -> Option<Value> {
    let top_of = |operand: &Operand| {
        let top = &ir[operand.value.node];
        let is_whole = operand.layout.is_contiguous()
            && operand.shape().elements() == top.output().shape.elements();
        (matches!(top.op.core, Some(Op::TopK(_))) && is_whole).then_some(top)
    };
    match node.op.core {
        None if node.op.epilogue == Expr::copy() && !node.writes_state() => {
            let copied = &node[Role::Arg(0)];
            top_of(copied).filter(|_| copied.dtype == node.output().dtype).map(|_| copied.value)
        }
        Some(Op::Gather) => {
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
