//! Sinkhorn's iteration on small matrices. Its divisions join one node, one by one.

use super::elementwise::{Term, call};
use super::engine::{Rewrite, Rewriter};
use crate::compiler::fused::Tail;
use crate::graph::expr::{Real, Reduction};
use crate::graph::func::Func;
use crate::graph::ir::{NodeId, Operand, Role};
use crate::graph::layout::Layout;
use crate::graph::prim::Op;

/// `m / (m.sum(axis) + eps)`, where `m` is `softmax(x) + eps` or an earlier such division.
pub(super) fn division(graph: &Rewriter<'_>, root: NodeId) -> Option<Rewrite> {
    let [Term::Tensor(matrices), Term::Tensor(divisors)] = call(graph.node(root), Func::Div)?
    else {
        return None;
    };
    let (start_id, start) = graph.producer(matrices)?;
    let (divisors_id, sums, eps) = plus_constant(graph, divisors)?;
    let (mut absorbed, done, first) = match start.op.tail {
        Some(Tail::Sinkhorn { divisions, eps: same }) if same == eps => {
            (vec![start_id], divisions, start)
        }
        _ => {
            let (_, shares, same) = plus_constant(graph, matrices)?;
            let (id, softmax) = graph.producer(shares)?;
            (softmax.op.is(&Op::Softmax) && same == eps).then_some((
                vec![start_id, id],
                0,
                softmax,
            ))?
        }
    };

    let shape = matrices.shape();
    let axis = shape.len().checked_sub(2)? + done % 2;
    let order: Vec<usize> = (0..shape.len()).filter(|&i| i != axis).chain([axis]).collect();
    let mut one_for_each_sum = shape.clone();
    one_for_each_sum.0[axis] = 1;
    let (sum_id, sum) = graph.producer(sums)?;
    let matches = sum.op.is(&Op::Reduce(Reduction::Sum))
        && sum[Role::X] == matrices.with_layout(matrices.layout.permute(&order))
        && Layout::contiguous(&one_for_each_sum).broadcast_to(shape)? == divisors.layout
        && first[Role::X].shape() == shape;
    matches.then_some(())?;

    absorbed.extend([sum_id, divisors_id]);
    let mut fused = first.clone();
    fused.op.tail = Some(Tail::Sinkhorn { divisions: done + 1, eps });
    graph.propose("sinkhorn", root, &absorbed, fused)
}

/// If `view` shows a tensor plus a constant: the node, and those two.
fn plus_constant<'a>(
    graph: &'a Rewriter<'_>,
    view: &Operand,
) -> Option<(NodeId, &'a Operand, Real)> {
    let (id, node) = graph.viewed(view)?;
    let [Term::Tensor(tensor), Term::Float(constant)] = call(node, Func::Add)? else { return None };
    Some((id, tensor, Real::new(constant)))
}
