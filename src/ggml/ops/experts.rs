//! Recognizes how llama.cpp spells the routing and the mixing of experts, and gives the spellings
//! that fuse better. The nodes that they replace are built all the same, and dropped if unread.

use vkgraph::{DType, Result, Tensor};

use super::call::Call;
use super::constants::SORT_ORDER_DESC;
use crate::split::{Node, Split, View};

/// How many nodes after its sort a router's division is looked for.
const ROUTER_NODES: usize = 32;

/// The weighted sum of a token's experts, if this addition completes one. llama.cpp adds up a view
/// for each expert, while our products take in a sum over their axis.
pub fn mixture<'g>(c: &Call<'_, 'g>) -> Option<Result<Tensor<'g>>> {
    let (split, weighted) = (c.translator.split, c.node.source(1)?.root);
    let whole = split.roots[weighted].whole;
    let [1, tokens, slots @ (2..), len] = whole.shape else { return None };
    let [_, token_stride, slot_stride, element_stride] = whole.strides;
    let strides = [0, 0, token_stride, element_stride];
    let slot = |index| {
        Some(View { shape: [1, 1, tokens, len], strides, offset: index * slot_stride, ..whole })
    };

    let mut sum = c.node;
    for index in (2..slots).rev() {
        (sum.source(1) == slot(index)).then_some(())?;
        sum = only_writer(split, sum.source(0)?).filter(|node| node.operation.name == "ADD")?;
    }
    (sum.source(0) == slot(0) && sum.source(1) == slot(1)).then_some(())?;
    let scaling = only_writer(split, whole).filter(|node| node.operation.name == "MUL")?;
    let [products, weights] = [scaling.source(0)?, scaling.source(1)?];
    let is_unchanged = |view| producer(split, view).is_some();
    let is_plain = [whole, products, weights].iter().all(|view| view.dtype == DType::F32);
    (is_plain
        && weights.shape == [1, tokens, slots, 1]
        && is_unchanged(products)
        && is_unchanged(weights))
    .then_some(())?;
    let read = |view| Ok(c.translator.read(&view)?.squeeze(0));
    Some(read(products).and_then(|products| Ok((products * read(weights)?).sum(1))))
}

/// The node whose result is this view, if nothing else writes its root.
fn only_writer(split: &Split, view: View) -> Option<&Node> {
    let root = &split.roots[view.root];
    let node = &split.nodes[root.first];
    (root.is_computed() && root.last_write == Some(root.first) && node.result == view)
        .then_some(node)
}

/// The same for the root of any view.
fn producer(split: &Split, view: View) -> Option<&Node> {
    only_writer(split, split.roots[view.root].whole)
}

/// If this division makes the best of a softmax sum to 1: the softmax of their logits.
pub fn weights<'g>(c: &Call<'_, 'g>) -> Option<Result<Tensor<'g>>> {
    let (logits, ids) = router(c.translator.split, c.node)?;
    let read = |view| Ok(c.translator.read(&view)?.flatten(0, 2));
    Some(read(logits).and_then(|logits| Ok(logits.take_along_rows(read(ids)?).softmax())))
}

/// If this sort is such a router's: the logits, which have the same order. A product can then find
/// its expert without waiting for the sort.
pub fn logits<'g>(c: &Call<'_, 'g>) -> Option<Result<Tensor<'g>>> {
    let split = c.translator.split;
    let later = split.nodes[split.roots[c.node.result.root].first..].iter().take(ROUTER_NODES);
    let (logits, _) = later
        .filter_map(|node| router(split, node))
        .find(|(_, ids)| ids.root == c.node.result.root)?;
    Some(c.translator.read(&logits))
}

/// The logits and the ids of `w / clamp(sum(w))`, where `w` are the best of `softmax(logits)`.
fn router(split: &Split, division: &Node) -> Option<(View, View)> {
    // The node that gives all of a source, under any shape.
    let source = |node: &Node, index, name| {
        let view = node.source(index)?;
        let is_all = view.is_contiguous()
            && view.covers(&split.roots[view.root])
            && view.dtype == DType::F32;
        producer(split, view).filter(|node| is_all && node.operation.name == name)
    };
    (division.operation.name == "DIV").then_some(())?;
    let (lookup, clamp) = (source(division, 0, "GET_ROWS")?, source(division, 1, "CLAMP")?);
    let (sum, softmax) = (source(clamp, 0, "SUM_ROWS")?, source(lookup, 0, "SOFT_MAX")?);
    let (logits, ids) = (softmax.source(0)?, lookup.source(1)?);
    let sort = producer(split, ids).filter(|node| node.operation.name == "ARGSORT")?;
    producer(split, logits)?;

    let ([1, 1, tokens, count], used) = (logits.shape, ids.shape[3]) else { return None };
    let best = View { shape: [1, 1, tokens, used], ..sort.result }.normalized();
    let is_router = ids == best
        && sort.source(0) == Some(softmax.result)
        && sort.parameters[0] == SORT_ORDER_DESC
        && softmax.sources.len() == 1
        && softmax.float(0) == 1.0
        && lookup.source(0)?.shape == [1, tokens, count, 1]
        && sum.source(0) == division.source(0)
        && division.result.shape == [1, 1, tokens, used]
        && division.source(1)?.shape == [1, 1, tokens, 1]
        // The best sum to at least this, so the bounds change nothing.
        && clamp.float(0) < 0.5 * used as f32 / count as f32
        && clamp.float(1) > 2.0;
    is_router.then_some((logits, ids))
}
