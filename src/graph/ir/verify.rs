//! Checks all that passes and executors take for granted about a graph.
//!
//! The builder gives nothing else, and a graph from a file is trusted only after this.

use std::collections::HashSet;

use super::dag::Ir;
use super::node::Node;
use super::operand::{NodeId, Operand, Value, ValueType};
use super::role::Role;
use crate::graph::prim::Leaf;
use crate::graph::{Checked, require};

impl Ir {
    /// The verifier of the built IR.
    pub fn verify(&self) -> Checked<()> {
        self.verify_with(
            <Node>::leaf,
            |node| node.op.name(),
            |node| {
                let results = node.op.infer(&node.inputs, Some(node.output()))?;
                let describe = |all: &[ValueType]| {
                    all.iter().map(ValueType::to_string).collect::<Vec<_>>().join(" and ")
                };
                let (gives, declared) = (&results[..], &node.outputs[..]);
                require!(
                    gives == declared,
                    "it gives {}, not {}",
                    describe(gives),
                    describe(declared)
                );
                if let Some(destination) = node.input(Role::Destination) {
                    require!(
                        node.values_read().filter(|value| *value == destination.value).count() == 1,
                        "it reads the state that it writes; copy that with a map first"
                    );
                }
                Ok(())
            },
        )
    }
}

impl<O> Ir<O> {
    /// Checks the rules between nodes, which hold in both IRs, and each node by `check`. That may
    /// assume that the node's views are sound.
    pub fn verify_with(
        &self,
        leaf: fn(&Node<O>) -> Option<&Leaf>,
        name: fn(&Node<O>) -> &'static str,
        check: impl Fn(&Node<O>) -> Checked<()>,
    ) -> Checked<()> {
        let places = vec![None; self.id_bound()];
        let mut verifier = Verifier { ir: self, leaf, storage: places.clone(), latest: places };
        let mut named = HashSet::new();
        for (id, node) in self.nodes() {
            let is_new = leaf(node).is_none_or(|it| it.tensor_name().is_none() || named.insert(it));
            require!(is_new, "node {id}: another {} has its name", name(node));
            let checked = verifier.admit(id, node, &check);
            checked.map_err(|message| format!("node {id} ({}): {message}", name(node)))?;
        }
        let mut names = HashSet::new();
        for (name, value) in &self.outputs {
            require!(names.insert(name), "two outputs are named {name:?}");
            let (storage, ValueType { dtype, .. }) =
                verifier.stored(*value).map_err(|message| format!("output {name:?}: {message}"))?;
            require!(
                leaf(&self[storage]).is_none(),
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
    leaf: fn(&Node<O>) -> Option<&Leaf>,
    /// As [`Ir::storage`].
    storage: Vec<Option<NodeId>>,
    /// The node that has the current contents of this one's memory.
    latest: Vec<Option<NodeId>>,
}

impl<O> Verifier<'_, O> {
    fn admit(
        &mut self,
        id: NodeId,
        node: &Node<O>,
        check: impl Fn(&Node<O>) -> Checked<()>,
    ) -> Checked<()> {
        require!(self.ir.has_its_edges(id), "its edges are not those of its operands");
        node.outputs.iter().try_for_each(ValueType::check)?;
        for (role, operand) in node.inputs.iter().filter(|(_, it)| it.value.has_node()) {
            let checked = self.stored(operand.value).and_then(|(_, of)| operand.check_view(of));
            checked.map_err(|message| format!("{role}: {message}"))?;
        }
        check(node)?;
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
        let is_state = matches!((self.leaf)(&self.ir[state]), Some(Leaf::State(_)));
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
