//! Checks all that passes and executors take for granted about a graph.
//!
//! The builder gives nothing else, and a graph from a file is trusted only after this.

use std::collections::HashSet;

use super::dag::Ir;
use super::node::{Node, Operation};
use super::operand::{NodeId, Operand, Value, ValueType};
use super::role::Role;
use crate::graph::prim::{Leaf, Op};
use crate::graph::{Checked, require};

/// The built IR: each node is a primitive that obeys its shape rule.
impl Operation for Op {
    fn name(&self) -> &'static str {
        (**self).name()
    }

    fn leaf(&self) -> Option<&Leaf> {
        if let Self::Leaf(leaf) = self { Some(leaf) } else { None }
    }

    fn check(node: &Node) -> Checked<()> {
        let results = node.op.infer(&node.inputs, Some(node.output()))?;
        let describe = |all: &[ValueType]| {
            all.iter().map(ValueType::to_string).collect::<Vec<_>>().join(" and ")
        };
        let (gives, declared) = (&results[..], &node.outputs[..]);
        require!(gives == declared, "it gives {}, not {}", describe(gives), describe(declared));
        if let Some(destination) = node.input(Role::Destination) {
            require!(
                node.values_read().filter(|value| *value == destination.value).count() == 1,
                "it reads the state that it writes; copy that with a map first"
            );
        }
        Ok(())
    }
}

impl<O: Operation> Ir<O> {
    /// Checks the rules between nodes, which hold in both IRs, and each node by its IR's own rule.
    pub fn verify(&self) -> Checked<()> {
        let places = vec![None; self.id_bound()];
        let mut verifier = Verifier { ir: self, storage: places.clone(), latest: places };
        let mut named = HashSet::new();
        for (id, node) in self.nodes() {
            let is_new =
                node.leaf().is_none_or(|it| it.tensor_name().is_none() || named.insert(it));
            require!(is_new, "node {id}: another {} has its name", node.op.name());
            let checked = verifier.admit(id, node);
            checked.map_err(|message| format!("node {id} ({}): {message}", node.op.name()))?;
        }
        let mut names = HashSet::new();
        for (name, value) in &self.outputs {
            require!(names.insert(name), "two outputs are named {name:?}");
            let (storage, ValueType { dtype, .. }) =
                verifier.stored(*value).map_err(|message| format!("output {name:?}: {message}"))?;
            require!(
                self[storage].leaf().is_none(),
                "output {name:?} is not computed; copy node {} with a map",
                value.node
            );
            require!(!dtype.is_encoded(), "output {name:?} is {dtype}; cast it to a float type");
        }
        Ok(())
    }
}

/// Its lists have an entry for each node that was admitted.
struct Verifier<'a, O> {
    ir: &'a Ir<O>,
    /// As [`Ir::storage`].
    storage: Vec<Option<NodeId>>,
    /// The node that has the current contents of this one's memory.
    latest: Vec<Option<NodeId>>,
}

impl<O: Operation> Verifier<'_, O> {
    fn admit(&mut self, id: NodeId, node: &Node<O>) -> Checked<()> {
        require!(self.ir.has_its_edges(id), "its edges are not those of its operands");
        node.outputs.iter().try_for_each(ValueType::check)?;
        for (role, operand) in node.inputs.iter().filter(|(_, it)| it.value.has_node()) {
            let checked = self.stored(operand.value).and_then(|(_, of)| operand.check_view(of));
            checked.map_err(|message| format!("{role}: {message}"))?;
        }
        O::check(node)?;
        let storage = node.input(Role::Destination).map_or(Ok(id), |it| self.written_state(it))?;
        self.storage[id] = Some(storage);
        self.latest[storage] = Some(id);
        Ok(())
    }

    /// The node whose memory holds a value, and its type, if the value is there now.
    fn stored(&self, Value { node, output }: Value) -> Checked<(NodeId, &ValueType)> {
        let storage = self.storage.get(node).copied().flatten().ok_or_else(|| not_earlier(node))?;
        let latest = self.latest[storage].unwrap_or(node);
        require!(latest == node, "node {latest} has overwritten the state of node {node}");
        let of = self.ir[storage].outputs.get(usize::from(output));
        Ok((storage, of.ok_or_else(|| no_result(node, output))?))
    }

    fn written_state(&self, destination: &Operand) -> Checked<NodeId> {
        let (state, _) = self.stored(destination.value)?;
        let is_state = matches!(self.ir[state].leaf(), Some(Leaf::State(_)));
        require!(is_state, "only state can be written");
        Ok(state)
    }
}

pub(crate) fn not_earlier(node: NodeId) -> String {
    format!("there is no node {node} before it")
}

pub(crate) fn no_result(node: NodeId, output: u8) -> String {
    format!("node {node} has no result {output}")
}
