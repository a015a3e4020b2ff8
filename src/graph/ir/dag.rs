//! The nodes of a graph, and who reads whom.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use petgraph::stable_graph::{EdgeReference, NodeIndex, StableDiGraph};
use petgraph::visit::{Dfs, DfsPostOrder, EdgeFiltered, EdgeRef, IntoNodeReferences};
use petgraph::visit::{NodeIndexable, Reversed, VisitMap, Walker};
use petgraph::{Incoming, Outgoing};

use super::node::{Node, Operation, Origin};
use super::operand::{NodeId, Value, ValueType};
use super::role::Role;
use crate::dtype::DType;
use crate::graph::layout::Layout;
use crate::graph::prim::{Leaf, Op};

/// Leads from the node that gives an operand to its reader, and holds the number of the output.
///
/// petgraph removes an edge in time linear in its nodes' degrees, and one value may have 100,000
/// readers. So an outdated edge becomes `None`, and [`Ir::remove_dead`] removes all those at once.
type Edge = Option<u8>;

/// A graph whose ids are in program order: each node follows its operands, and a state write
/// follows every reader of the version that it replaces.
#[derive(Clone, Debug)]
pub(crate) struct Ir<O = Op> {
    dag: StableDiGraph<Node<O>, Edge>,
    /// Each is a computed value: never a leaf, nor a version of a state tensor. The user's come
    /// first, and then those that `checks` read.
    pub outputs: Vec<(String, Value)>,
    pub checks: Vec<IndexCheck>,
    /// The state tensors that must be given values before they are read.
    pub parameters: BTreeSet<Arc<str>>,
}

/// Indices that the host looks at in each run. One that reaches `len` fails the run.
#[derive(Clone, Debug)]
pub(crate) struct IndexCheck {
    pub op: Arc<str>,
    pub location: Origin,
    pub len: usize,
    /// The name of the input that holds them. Otherwise they, or their largest, are in the
    /// next of the outputs that are not the user's, and this tells that value from others.
    pub port: Arc<str>,
    pub is_input: bool,
    pub dtype: DType,
    /// Where they are in that. It shows no element twice.
    pub layout: Layout,
}

impl<O> Default for Ir<O> {
    fn default() -> Self {
        let (dag, outputs, checks, parameters) = Default::default();
        Self { dag, outputs, checks, parameters }
    }
}

impl<O> std::ops::Index<NodeId> for Ir<O> {
    type Output = Node<O>;

    fn index(&self, id: NodeId) -> &Node<O> {
        &self.dag[NodeIndex::new(id)]
    }
}

impl<O> Ir<O> {
    /// In program order.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Node<O>)> {
        self.dag.node_references().map(|(index, node)| (index.index(), node))
    }

    pub fn get(&self, id: NodeId) -> Option<&Node<O>> {
        u32::try_from(id).ok().and_then(|id| self.dag.node_weight(id.into()))
    }

    /// A number above all ids.
    pub fn id_bound(&self) -> NodeId {
        self.dag.node_bound()
    }

    /// The node of each operand that views this value.
    pub fn readers(&self, value: Value) -> impl Iterator<Item = NodeId> {
        let edges = self.dag.edges_directed(NodeIndex::new(value.node), Outgoing);
        edges
            .filter(move |edge| *edge.weight() == Some(value.output))
            .map(|edge| edge.target().index())
    }

    /// The write that replaces this version of a state tensor.
    pub fn overwriter(&self, version: Value) -> Option<NodeId> {
        let replaces = |id: &NodeId| {
            self[*id].input(Role::Destination).is_some_and(|old| old.value == version)
        };
        self.readers(version).find(replaces)
    }

    /// The outputs that the user declared.
    pub fn own_outputs(&self) -> &[(String, Value)] {
        let hidden = self.checks.iter().filter(|check| !check.is_input).count();
        &self.outputs[..self.outputs.len() - hidden]
    }

    pub fn value_type(&self, value: Value) -> &ValueType {
        &self[value.node].outputs[usize::from(value.output)]
    }

    /// For each id, the node whose memory holds its output 0: itself, or for a state write the
    /// state's leaf.
    pub fn storage(&self) -> Vec<NodeId> {
        let mut storage: Vec<NodeId> = (0..self.id_bound()).collect();
        for (id, node) in self.nodes() {
            storage[id] = node.input(Role::Destination).map_or(id, |old| storage[old.value.node]);
        }
        storage
    }

    /// Appends a node whose operands exist. No node may have been removed, or it would take that id.
    pub fn add(&mut self, node: Node<O>) -> NodeId {
        let id = self.dag.add_node(node).index();
        debug_assert_eq!(id + 1, self.id_bound());
        self.connect(id);
        id
    }

    pub fn replace(&mut self, id: NodeId, node: Node<O>) {
        self.edit(id, |old| *old = node);
    }

    /// Changes a node, and its edges with it.
    pub fn edit(&mut self, id: NodeId, change: impl FnOnce(&mut Node<O>)) {
        let index = NodeIndex::new(id);
        change(&mut self.dag[index]);
        let mut edges = self.dag.neighbors_directed(index, Incoming).detach();
        while let Some(edge) = edges.next_edge(&self.dag) {
            self.dag[edge] = None;
        }
        self.connect(id);
    }

    /// Has all operands and outputs that name `old` name `new` instead.
    pub fn redirect(&mut self, old: Value, new: Value) {
        let mut edges = self.dag.neighbors(NodeIndex::new(old.node)).detach();
        while let Some((edge, reader)) = edges.next(&self.dag) {
            if self.dag[edge].take_if(|output| *output == old.output).is_none() {
                continue;
            }
            self.dag.add_edge(NodeIndex::new(new.node), reader, Some(new.output));
            let operands = self.dag[reader].inputs.iter_mut().map(|(_, operand)| operand);
            operands.filter(|operand| operand.value == old).for_each(|it| it.value = new);
        }
        self.outputs.iter_mut().filter(|(_, value)| *value == old).for_each(|it| it.1 = new);
    }

    /// Removes the nodes that neither an output nor a state write depends on.
    pub fn remove_dead(&mut self)
    where
        O: Operation,
    {
        let is_root =
            |node: &Node<O>| node.writes_state() || node.leaf().is_some_and(Leaf::is_set_by_host);
        let roots = self.nodes().filter(|(_, node)| is_root(node)).map(|(id, _)| id);
        let roots = roots.chain(self.outputs.iter().map(|(_, value)| value.node));
        let mut search = Dfs::empty(&self.dag);
        search.stack.extend(roots.map(NodeIndex::new));
        while search.next(Reversed(&current(&self.dag))).is_some() {}
        self.dag.clear_edges();
        for index in (0..self.id_bound()).map(NodeIndex::new) {
            if search.discovered.is_visited(&index) {
                self.connect(index.index());
            } else {
                self.dag.remove_node(index);
            }
        }
    }

    /// A copy, under the same ids, with other nodes that have the same operands.
    pub fn map<P>(&self, mut convert: impl FnMut(NodeId, &Node<O>) -> Node<P>) -> Ir<P> {
        Ir {
            dag: self.dag.map(|index, node| convert(index.index(), node), |_, edge| *edge),
            outputs: self.outputs.clone(),
            checks: self.checks.clone(),
            parameters: self.parameters.clone(),
        }
    }

    /// Restores the program order: each of the `late` nodes moves in front of the writes that
    /// replace what it reads.
    pub fn hoist(mut self, late: &[NodeId]) -> Self {
        for &id in late {
            let writes: Vec<_> =
                self[id].values_read().filter_map(|it| self.overwriter(it)).collect();
            for write in writes {
                self.dag.add_edge(NodeIndex::new(id), NodeIndex::new(write), Some(0));
            }
        }
        let (mut search, mut order) = (DfsPostOrder::empty(&self.dag), Vec::new());
        for index in self.dag.node_indices() {
            search.move_to(index);
            order.extend((&mut search).iter(Reversed(&current(&self.dag))));
        }

        let Self { mut dag, outputs, checks, parameters } = self;
        let mut sorted = Self { outputs, checks, parameters, ..Self::default() };
        let mut new_ids = HashMap::new();
        dag.clear_edges();
        for (index, mut node) in order.into_iter().filter_map(|it| Some((it, dag.remove_node(it)?)))
        {
            node.inputs.iter_mut().for_each(|(_, it)| it.value.node = new_ids[&it.value.node]);
            new_ids.insert(index.index(), sorted.add(node));
        }
        sorted.outputs.iter_mut().for_each(|(_, value)| value.node = new_ids[&value.node]);
        sorted
    }

    /// Whether the edges into a node are those of its operands.
    pub(super) fn has_its_edges(&self, id: NodeId) -> bool {
        let edges = self.dag.edges_directed(NodeIndex::new(id), Incoming);
        let mut found: Vec<_> = edges
            .filter_map(|it| Some(Value { node: it.source().index(), output: (*it.weight())? }))
            .collect();
        let mut wanted: Vec<_> = self[id].values_read().filter(|it| it.has_node()).collect();
        found.sort_unstable();
        wanted.sort_unstable();
        found == wanted
    }

    fn connect(&mut self, id: NodeId) {
        let index = NodeIndex::new(id);
        for input in 0..self.dag[index].inputs.len() {
            let value = self.dag[index].inputs[input].1.value;
            if value.has_node() {
                self.dag.add_edge(NodeIndex::new(value.node), index, Some(value.output));
            }
        }
    }
}

/// The graph without its outdated edges.
fn current<N>(
    dag: &StableDiGraph<N, Edge>,
) -> EdgeFiltered<&StableDiGraph<N, Edge>, impl Fn(EdgeReference<'_, Edge>) -> bool> {
    EdgeFiltered(dag, |edge: EdgeReference<'_, Edge>| edge.weight().is_some())
}
