//! Expert routing: the scoring before a `TopK`, and the weighting after it, join it one by one.

use super::elementwise::{Term, call};
use super::engine::{Rewrite, Rewriter};
use crate::compiler::fused::{Node, Routing, Score, Tail, Weighting};
use crate::graph::expr::{Real, Reduction};
use crate::graph::func::Func;
use crate::graph::ir::{NodeId, Operand, Role, Value};
use crate::graph::layout::Layout;
use crate::graph::prim::Op;

/// `top_k(softmax(x))`
pub(super) fn softmax_before(graph: &Rewriter<'_>, root: NodeId) -> Option<Rewrite> {
    let top = graph.node(root);
    let routing = routing_of(top).filter(|routing| routing.score == Score::Plain)?;
    let (id, softmax) = graph.row_producer(&top[Role::X])?;
    (softmax.op.is(&Op::Softmax) && !top.has(Role::Bias)).then_some(())?;
    let mut fused = with_routing(top, Routing { score: Score::Softmax, ..routing });
    fused.set_input(Role::X, softmax[Role::X].clone());
    graph.propose("topk_moe_early_softmax", root, &[id], fused)
}

/// `p[top_k(p + bias)]`, with the function that gives `p` from the logits.
pub(super) fn biased_choice(graph: &Rewriter<'_>, root: NodeId) -> Option<Rewrite> {
    let gather = graph.node(root);
    (gather.op.is(&Op::Gather) && gather.output().shape.len() == 2).then_some(())?;
    let (scores, ids) = (&gather[Role::X], &gather[Role::Ids]);
    let Value { node: top_id, output: 1 } = ids.value else { return None };
    let top = graph.node(top_id);
    let (routing, k) = (routing_of(top)?, top.output().shape.row_len());
    let (sum_id, sum) = graph.row_producer(&top[Role::X])?;
    let [Term::Tensor(a), Term::Tensor(b)] = call(sum, Func::Add)? else { return None };
    let is_scores = |x: &Operand| x.value == scores.value && x.layout.same_order(&scores.layout);
    let (_, bias) = [(a, b), (b, a)].into_iter().find(|(x, _)| is_scores(x))?;
    let matches = routing == Routing::default()
        && !top.has(Role::Bias)
        && ids.layout == Layout::contiguous(&[top.output().shape.rows(), k].into())
        && scores.shape().row_len() == top[Role::X].shape().row_len();
    matches.then_some(())?;

    let (score, logits, mut absorbed) = scoring(graph, scores)?;
    let mut fused = with_routing(top, Routing { score, ..routing });
    fused.inputs = vec![(Role::X, logits.clone()), (Role::Bias, bias.clone())];
    absorbed.extend([sum_id, top_id]);
    graph.propose("topk_moe_bias", root, &absorbed, fused)
}

/// The function that gives `scores`, its input, and its nodes.
fn scoring<'a>(
    graph: &'a Rewriter<'_>,
    scores: &Operand,
) -> Option<(Score, &'a Operand, Vec<NodeId>)> {
    let (id, node) = graph.row_producer(scores)?;
    if node.op.is(&Op::Softmax) {
        return Some((Score::Softmax, &node[Role::X], vec![id]));
    }
    if let Some([Term::Tensor(logits)]) = call(node, Func::Sigmoid) {
        return Some((Score::Sigmoid, logits, vec![id]));
    }
    let [Term::Tensor(square)] = call(node, Func::Sqrt)? else { return None };
    let (inner_id, inner) = graph.row_producer(square)?;
    let [Term::Tensor(logits)] = call(inner, Func::Softplus)? else { return None };
    Some((Score::SqrtSoftplus, logits, vec![id, inner_id]))
}

/// `softmax(top_k(x))`
pub(super) fn softmax_after(graph: &Rewriter<'_>, root: NodeId) -> Option<Rewrite> {
    let softmax = graph.node(root);
    softmax.op.is(&Op::Softmax).then_some(())?;
    let (id, fused) = weighted(graph, &softmax[Role::X], Weighting::Softmax)?;
    graph.propose("topk_moe_late_softmax", root, &[id], fused)
}

/// `w / clamp(sum(w), low, high)`, with either bound optional.
pub(super) fn normalize_after(graph: &Rewriter<'_>, root: NodeId) -> Option<Rewrite> {
    let [Term::Tensor(weights), Term::Tensor(mut total)] = call(graph.node(root), Func::Div)?
    else {
        return None;
    };
    let one_per_row = Layout::contiguous(&weights.shape().with_row_len(1));
    (one_per_row.broadcast_to(weights.shape())? == total.layout).then_some(())?;
    let (mut id, mut node) = graph.viewed(total)?;
    let mut absorbed = vec![id];
    let mut bounds = [f32::INFINITY, f32::NEG_INFINITY];
    for (func, bound) in [Func::Min, Func::Max].into_iter().zip(&mut bounds) {
        if let Some([Term::Tensor(inner), Term::Float(value)]) = call(node, func) {
            (total, *bound) = (inner, value);
            (id, node) = graph.producer(total)?;
            absorbed.push(id);
        }
    }
    let summed = node.op.is(&Op::Reduce(Reduction::Sum)).then(|| &node[Role::X])?;
    (summed == weights && !bounds.iter().any(|bound| bound.is_nan())).then_some(())?;
    let [high, low] = bounds.map(Real::new);
    let (top_id, fused) = weighted(graph, weights, Weighting::Normalize(low, high))?;
    absorbed.push(top_id);
    graph.propose("topk_moe_norm", root, &absorbed, fused)
}

/// The `TopK` that gives `values`, with this weighting.
fn weighted(
    graph: &Rewriter<'_>,
    values: &Operand,
    weighting: Weighting,
) -> Option<(NodeId, Node)> {
    let (id, top) = graph.row_producer(values)?;
    let routing = routing_of(top).filter(|routing| routing.weighting == Weighting::Plain)?;
    Some((id, with_routing(top, Routing { weighting, ..routing })))
}

/// What has joined the node so far, if it is a `TopK`.
fn routing_of(node: &Node) -> Option<Routing> {
    matches!(node.op.core, Some(Op::TopK(_))).then(|| node.op.routing())
}

fn with_routing(top: &Node, routing: Routing) -> Node {
    let mut fused = top.clone();
    fused.op.tail = Some(Tail::Routing(routing));
    fused
}
