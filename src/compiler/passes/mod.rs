//! Graph-to-graph passes. Each is a pure function that keeps the nodes in program order.

mod elementwise;
mod engine;
mod inline;
mod matmul;
mod norm;
pub(crate) mod partition;
mod routing;
mod selection;
mod simplify;
mod sinkhorn;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use engine::{Rewriter, Rule};
pub(crate) use simplify::simplify;

use crate::graph::ir::{Ir, Node, Value};

/// Each phase is one sweep over the nodes. Patterns of plain ops come before the chains that
/// would swallow their parts, and chains are complete before they become epilogues. What is
/// left then may be computed more than once. A lookup joins its readers before it takes in the
/// work on its ids, which each of them would repeat.
const PHASES: [&[Rule]; 5] = [
    &[
        routing::softmax_before,
        routing::biased_choice,
        routing::softmax_after,
        routing::normalize_after,
        matmul::mix,
        sinkhorn::division,
    ],
    &[elementwise::chain],
    &[matmul::glu, elementwise::epilogue, norm::into_rope, norm::into_matmul, matmul::into_rope],
    &[inline::short_sum, inline::argument],
    &[inline::ids, inline::argument, inline::prologue],
];

/// Fuses nodes wherever `can_run` accepts the result. Also counts the sites of each rule.
pub(crate) fn fuse(ir: Ir, can_run: &dyn Fn(&Node) -> bool) -> (Ir, BTreeMap<&'static str, usize>) {
    let (ir, sites) = rewrite(ir, can_run);
    (simplify::remove_dead(ir), sites)
}

/// The computed values that are still stored, with the same contents, after [`fuse`].
pub(crate) fn stored_values(
    ir: Ir,
    can_run: &dyn Fn(&Node) -> bool,
) -> impl Iterator<Item = Value> {
    let output_counts: Vec<usize> = ir.nodes.iter().map(|node| node.outputs.len()).collect();
    let (ir, _) = rewrite(ir, can_run);
    let added = ir.nodes.len() - output_counts.len();
    let nodes = ir.nodes.into_iter().skip(added).zip(output_counts).enumerate();
    nodes.filter(|(_, (node, _))| !node.op.is_source()).flat_map(|(id, (node, outputs))| {
        // Output 0 of such a node may have become that of a later one.
        let has_moved = node.outputs.len() > 1 && !node.fusions.is_empty();
        (u8::from(has_moved)..outputs as u8).map(move |output| Value { node: id, output })
    })
}

/// Leaves every node in its place, behind any that it adds in front.
fn rewrite(mut ir: Ir, can_run: &dyn Fn(&Node) -> bool) -> (Ir, BTreeMap<&'static str, usize>) {
    let sorts = selection::select_instead_of_sorting(&mut ir);
    let mut rewriter = Rewriter::new(inline::with_counter(ir), can_run);
    for rules in PHASES {
        rewriter.sweep(rules);
    }
    let (ir, mut sites) = rewriter.finish();
    sites.extend((sorts > 0).then_some((selection::RULE, sorts)));
    (ir, sites)
}
