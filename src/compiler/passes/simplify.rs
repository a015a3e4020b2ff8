//! Removal of dead nodes and common subexpressions.

use std::collections::HashMap;
use std::hash::BuildHasher;

use foldhash::fast::RandomState;

use crate::graph::ir::{Ir, Node, NodeId, Operation, Value};

/// Merges equal nodes, and drops those that reach no output and no state write.
pub(crate) fn simplify<O: Operation>(mut ir: Ir<O>) -> Ir<O> {
    debug_assert_eq!(ir.verify(), Ok(()), "before simplifying");
    merge_equal(&mut ir);
    ir.remove_dead();
    debug_assert_eq!(ir.verify(), Ok(()), "after simplifying");
    ir
}

/// Reads of state name a version, and no two writes replace the same one. So equal nodes have
/// equal values here too.
fn merge_equal<O: Operation>(ir: &mut Ir<O>) {
    fn key<O: Operation>(node: &Node<O>) -> impl std::hash::Hash + PartialEq {
        (&node.op, &node.inputs, &node.outputs)
    }
    let hasher = RandomState::default();
    let mut first_by_hash = HashMap::<u64, NodeId, RandomState>::default();
    first_by_hash.reserve(ir.id_bound());
    for id in 0..ir.id_bound() {
        let Some(node) = ir.get(id) else { continue };
        let first = *first_by_hash.entry(hasher.hash_one(key(node))).or_insert(id);
        if first != id && key(&ir[first]) == key(node) {
            for output in 0..node.outputs.len() as u8 {
                ir.redirect(Value { node: id, output }, Value { node: first, output });
            }
        }
    }
}
