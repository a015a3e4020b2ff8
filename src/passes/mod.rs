//! Graph-to-graph passes. Each is a pure function that keeps the nodes in program order.

mod elementwise;
mod engine;
mod matmul;
mod norm;
pub(crate) mod partition;
mod routing;
mod simplify;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use engine::{Rewriter, Rule};
pub(crate) use simplify::simplify;

use crate::graph::ir::{Ir, Node, Value};

/// Each phase is one sweep over the nodes. Patterns of plain ops come before the chains that
/// would swallow their parts, and chains are complete before they become epilogues.
const PHASES: [&[Rule]; 3] = [
    &[
        routing::softmax_before,
        routing::biased_choice,
        routing::softmax_after,
        routing::normalize_after,
        matmul::mix,
    ],
    &[elementwise::chain],
    &[matmul::glu, elementwise::epilogue, norm::into_rope, norm::into_matmul, matmul::into_rope],
];

/// Fuses nodes wherever `can_run` accepts the result. Also counts the sites of each rule.
pub(crate) fn fuse(ir: Ir, can_run: &dyn Fn(&Node) -> bool) -> (Ir, BTreeMap<&'static str, usize>) {
    let (ir, sites) = rewrite(ir, can_run).finish();
    (simplify::remove_dead(ir), sites)
}

/// The computed values that are still stored, with the same contents, after [`fuse`].
pub(crate) fn stored_values(
    ir: Ir,
    can_run: &dyn Fn(&Node) -> bool,
) -> impl Iterator<Item = Value> {
    let (ir, _) = rewrite(ir, can_run).finish();
    let computed = ir.nodes.into_iter().enumerate().filter(|(_, node)| !node.op.is_source());
    computed.flat_map(|(id, node)| {
        // Output 0 of such a node may have become that of a later one.
        let has_moved = node.outputs.len() > 1 && !node.fusions.is_empty();
        (u8::from(has_moved)..node.outputs.len() as u8)
            .map(move |output| Value { node: id, output })
    })
}

fn rewrite(ir: Ir, can_run: &dyn Fn(&Node) -> bool) -> Rewriter<'_> {
    let mut rewriter = Rewriter::new(ir, can_run);
    for rules in PHASES {
        rewriter.sweep(rules);
    }
    rewriter
}
