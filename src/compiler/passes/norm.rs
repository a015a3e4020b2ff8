//! An RMS norm, with its gain, becomes the prologue of the ops that read it.

use super::elementwise::{Term, call, is_plain};
use super::engine::{Rewrite, Rewriter};
use crate::graph::expr::Real;
use crate::graph::func::Func;
use crate::graph::ir::{Node, NodeId, NormKind, Op, Role};

pub(super) fn into_rope(graph: &Rewriter<'_>, root: NodeId) -> Option<Rewrite> {
    let Op::Rope { pairing, norm: None } = graph.node(root).op else { return None };
    let op = |eps| Op::Rope { pairing, norm: Some(eps) };
    let (norm, fused) = with_prologue(graph, root, Role::HeadGain, op)?;
    graph.propose("rms_norm_mul_rope", root, &[norm], fused)
}

/// The norm is recomputed, not absorbed: it is far cheaper than a barrier, and Q, K and V all
/// read the same one.
pub(super) fn into_matmul(graph: &Rewriter<'_>, root: NodeId) -> Option<Rewrite> {
    let node = graph.node(root);
    let Op::Matmul { norm: None, rope } = node.op else { return None };
    (!node.has(Role::Mix)).then_some(())?;
    let op = |eps| Op::Matmul { norm: Some(eps), rope };
    let (_, fused) = with_prologue(graph, root, Role::Gain, op)?;
    graph.propose("rms_norm_mul_matmul", root, &[], fused)
}

/// The norm that gives the root its `X`, and the root reading that norm's input instead.
fn with_prologue(
    graph: &Rewriter<'_>,
    root: NodeId,
    gain_role: Role,
    op: impl FnOnce(Real) -> Op,
) -> Option<(NodeId, Node)> {
    let reader = graph.node(root);
    let (id, norm) = graph.row_producer(&reader[Role::X])?;
    let Op::Norm { kind: NormKind::Rms, eps } = norm.op else { return None };
    let mut fused = Node { op: op(eps), ..reader.clone() };
    fused.set_input(Role::X, norm[Role::X].clone());
    match call(norm, Func::Mul) {
        Some([Term::Result, Term::Tensor(gain)] | [Term::Tensor(gain), Term::Result]) => {
            fused.set_input(gain_role, gain.clone());
        }
        _ => is_plain(norm).then_some(())?,
    }
    Some((id, fused))
}
