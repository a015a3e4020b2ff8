//! An RMS norm, with its gain, joins the ops that read it.

use super::elementwise::{Term, call, is_plain};
use super::engine::{Rewrite, Rewriter};
use crate::compiler::fused::Node;
use crate::graph::func::Func;
use crate::graph::ir::{NodeId, Role};
use crate::graph::prim::{Norm, NormKind, Op};

pub(super) fn into_rope(graph: &Rewriter<'_>, root: NodeId) -> Option<Rewrite> {
    matches!(graph.node(root).op.core, Some(Op::Rope(_))).then_some(())?;
    let (norm, fused) = with_norm(graph, root, Role::HeadGain)?;
    graph.propose("rms_norm_mul_rope", root, &[norm], fused)
}

/// The norm is recomputed, not absorbed: it is far cheaper than a barrier, and Q, K and V all
/// read the same one.
pub(super) fn into_matmul(graph: &Rewriter<'_>, root: NodeId) -> Option<Rewrite> {
    let node = graph.node(root);
    (node.op.core == Some(Op::Matmul) && !node.has(Role::Mix)).then_some(())?;
    let (_, fused) = with_norm(graph, root, Role::Gain)?;
    graph.propose("rms_norm_mul_matmul", root, &[], fused)
}

/// The norm that gives the root its `X`, and the root reading that norm's input instead.
fn with_norm(graph: &Rewriter<'_>, root: NodeId, gain_role: Role) -> Option<(NodeId, Node)> {
    let reader = graph.node(root);
    let (id, norm) = graph.row_producer(&reader[Role::X]).filter(|_| reader.op.norm.is_none())?;
    let Some(Op::Norm(Norm { kind: NormKind::Rms, eps })) = norm.op.core else { return None };
    let mut fused = reader.clone_with_room(1);
    fused.op.norm = Some(eps);
    fused.set_input(Role::X, norm[Role::X].clone());
    match call(norm, Func::Mul) {
        Some([Term::Result, Term::Tensor(gain)] | [Term::Tensor(gain), Term::Result]) => {
            fused.set_input(gain_role, gain.clone());
        }
        _ => is_plain(norm).then_some(())?,
    }
    Some((id, fused))
}
