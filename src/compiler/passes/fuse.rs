//! The order in which the fusion rules run.

use std::collections::BTreeMap;

use super::engine::{Rewriter, Rule};
use super::{elementwise, inline, matmul, norm, routing, selection, sinkhorn};
use crate::compiler::fused::{Ir, Node};
use crate::graph::Checked;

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

/// Fuses nodes wherever `can_run` accepts the result, and counts the sites of each rule. A node
/// that remains keeps its id.
pub(crate) fn fuse(ir: &mut Ir, can_run: &dyn Fn(&Node) -> bool) -> BTreeMap<&'static str, usize> {
    debug_assert_eq!(verify_live(ir), Ok(()), "before fusion");
    let sorts = selection::select_instead_of_sorting(ir);
    debug_assert_eq!(verify_live(ir), Ok(()), "after {}", selection::RULE);
    let mut sites = BTreeMap::from_iter((sorts > 0).then_some((selection::RULE, sorts)));
    let mut rewriter = Rewriter::new(ir, can_run, &mut sites);
    for (phase, rules) in PHASES.iter().enumerate() {
        rewriter.sweep(rules);
        debug_assert_eq!(verify_live(rewriter.ir), Ok(()), "after phase {phase}");
    }
    ir.remove_dead();
    sites
}

/// The nodes that were absorbed stay until the last phase is over, without their operands.
fn verify_live(ir: &Ir) -> Checked<()> {
    let mut live = ir.clone();
    live.remove_dead();
    live.verify()
}
