//! Reading again what an earlier node read, as a backward pass must.

use super::ir::{Ir, NodeId, Operand};
use super::layout::Layout;
use super::{Graph, Tensor};

impl Graph {
    /// The nodes so far, under the ids by which tensors know them.
    pub(crate) fn built(&self) -> Ir {
        self.builder.borrow().ir.clone()
    }

    /// A handle for an operand of an earlier node. If it is a version of a state tensor that has
    /// been overwritten since, this is a copy that is made while that version still exists.
    ///
    /// `storage` is the node whose memory holds the value.
    pub(crate) fn recall(&self, operand: &Operand, storage: NodeId) -> Tensor<'_> {
        self.build("recall", |at| {
            let latest = self.builder.borrow().latest_write.get(&storage).copied();
            if latest.is_none_or(|write| write == operand.value.node) {
                return Ok(operand.clone());
            }
            let copy = self.copy(operand.with_layout(operand.layout.distinct()), at)?;
            let builder = &mut *self.builder.borrow_mut();
            let node = &mut builder.ir.nodes[copy.value.node];
            node.inputs[0].1.value = operand.value;
            builder.late_copies.push(copy.value.node);
            copy.broadcast(operand.shape())
        })
    }
}

impl Layout {
    /// The view without the repetitions of its broadcast axes.
    pub fn distinct(&self) -> Self {
        let once = |(extent, stride)| (if stride == 0 { 1 } else { extent }, stride);
        Self::from_axes(self.axes().map(once), self.offset)
    }
}

/// Restores the program order: each of the `copies` moves to just after the version that it reads.
pub(super) fn hoist(ir: Ir, copies: &[NodeId]) -> Ir {
    if copies.is_empty() {
        return ir;
    }
    let Ir { nodes, mut outputs, checks, parameters } = ir;
    let mut nodes: Vec<_> = nodes.into_iter().enumerate().collect();
    nodes.sort_by_key(|(id, node)| match copies.binary_search(id) {
        Ok(_) => (node.inputs[0].1.value.node, 1),
        Err(_) => (*id, 0),
    });
    let mut new_ids = vec![0; nodes.len()];
    nodes.iter().enumerate().for_each(|(new, (old, _))| new_ids[*old] = new);
    let read = nodes.iter_mut().flat_map(|(_, node)| &mut node.inputs).map(|(_, it)| &mut it.value);
    for value in read.chain(outputs.iter_mut().map(|(_, value)| value)) {
        value.node = new_ids[value.node];
    }
    Ir { nodes: nodes.into_iter().map(|(_, node)| node).collect(), outputs, checks, parameters }
}
