//! Fusions that change what a matrix product computes.

use super::elementwise::{Term, call, compose, is_plain, private_producers};
use super::engine::{Rewrite, Rewriter};
use crate::compiler::fused::{HeadRope, Node, Tail};
use crate::graph::expr::Reduction;
use crate::graph::func::Func;
use crate::graph::ir::{NodeId, Operand, Role};
use crate::graph::layout::Layout;
use crate::graph::prim::Op;

fn is_single_product(node: &Node) -> bool {
    node.op.core == Some(Op::Matmul)
        && node.op.tail.is_none()
        && !node.has(Role::SecondWeight)
        && !node.has(Role::Mix)
}

/// `f(x·A, x·B)`: both products and any elementwise `f` in one kernel.
pub(super) fn glu(graph: &Rewriter<'_>, root: NodeId) -> Option<Rewrite> {
    let ids = private_producers(graph, root);
    let mut products =
        ids.iter().map(|&id| (id, graph.node(id))).filter(|(_, node)| is_single_product(node));
    let ((second_id, second), (first_id, first)) = (products.next()?, products.next()?);
    let (a, b) = (&first[Role::Weight], &second[Role::Weight]);
    let shares = |role| first.input(role) == second.input(role);
    let is_twin = first.op.norm == second.op.norm
        && (a.dtype, a.shape()) == (b.dtype, b.shape())
        && [Role::X, Role::Gain, Role::Ids].into_iter().all(shares);
    is_twin.then_some(())?;
    let mut fused = compose(graph.node(root), &[(first_id, first), (second_id, second)])?;
    fused.set_input(Role::SecondWeight, b.clone());
    graph.propose("matmul_epilogue_glu", root, &[first_id, second_id], fused)
}

/// The weighted sum of a token's expert products becomes one long dot product.
pub(super) fn mix(graph: &Rewriter<'_>, root: NodeId) -> Option<Rewrite> {
    let sum = graph.node(root);
    sum.op.is(&Op::Reduce(Reduction::Sum)).then_some(())?;
    let (scaled_id, scaled) = graph.viewed(&sum[Role::X])?;
    let [Term::Tensor(a), Term::Tensor(b)] = call(scaled, Func::Mul)? else { return None };
    let fuse = |(products, factors): (&Operand, &Operand)| {
        let (product_id, product) = graph.producer(products)?;
        (is_single_product(product) && product.has(Role::Ids)).then_some(())?;
        let shape = &product.output().shape;
        let slots_last = Layout::contiguous(shape).permute(&[0, 2, 1]);
        let is_mix = factors.shape() == shape
            && factors.layout.strides[2] == 0
            && sum[Role::X].layout == slots_last;
        is_mix.then_some(())?;
        let mut fused = product.clone();
        fused.outputs[0].shape = [shape[0], shape[2]].into();
        fused.set_input(Role::Mix, factors.with_layout(factors.layout.row_starts()));
        graph.propose("matmul_epilogue_mix", root, &[scaled_id, product_id], fused)
    };
    [(a, b), (b, a)].into_iter().find_map(fuse)
}

/// Queries and keys are rotated by the kernel that projects them.
pub(super) fn into_rope(graph: &Rewriter<'_>, root: NodeId) -> Option<Rewrite> {
    let rotation = graph.node(root);
    let Some(Op::Rope(pairing)) = rotation.op.core else { return None };
    let head_len = rotation.output().shape.row_len();
    let (id, product) = graph.producer(&rotation[Role::X])?;
    let has_whole_heads = product.output().shape.row_len().is_multiple_of(head_len);
    (is_single_product(product) && is_plain(product) && has_whole_heads).then_some(())?;
    let mut fused = product.clone();
    fused.op.tail = Some(Tail::Rope(HeadRope { head_len, pairing, norm: rotation.op.norm }));
    fused.inputs.extend(rotation.inputs.iter().filter(|(role, _)| *role != Role::X).cloned());
    graph.propose("matmul_epilogue_rope", root, &[id], fused)
}
