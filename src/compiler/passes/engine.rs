//! The rewrite engine. A rule only recognizes a pattern and builds the node that replaces it.
//! Whether that is legal is decided here, once for all rules.

use std::collections::{BTreeMap, HashMap};

use smallvec::SmallVec;

use crate::graph::expr::Expr;
use crate::graph::ir::{Ir, Node, NodeId, Op, Operand, Role, Value};

/// Looks for a pattern that ends at the given node, the root.
pub(super) type Rule = fn(&Rewriter<'_>, NodeId) -> Option<Rewrite>;

pub(super) struct Rewrite {
    name: &'static str,
    /// Its output 0 has the elements of the root's.
    fused: Node,
    /// The pattern's other nodes. Nothing outside the pattern may need their output 0. One with
    /// a second output must be the fused node's own op, whose place it then takes.
    absorbed: SmallVec<[NodeId; 4]>,
}

pub(super) struct Rewriter<'a> {
    ir: Ir,
    can_run: &'a dyn Fn(&Node) -> bool,
    /// How many operands and graph outputs name each node's output 0.
    reads: Vec<u32>,
    /// Whether each node makes a value of its own: it is neither a source nor a state write.
    is_computed: Vec<bool>,
    /// For each version of a state tensor, the node that replaces it.
    overwritten_by: HashMap<NodeId, NodeId>,
    /// Roots whose value now comes from an earlier node.
    moved: HashMap<Value, Value>,
    sites: BTreeMap<&'static str, usize>,
}

fn first_outputs_read(node: &Node) -> impl Iterator<Item = NodeId> + '_ {
    let values = node.inputs.iter().map(|(_, operand)| operand.value);
    values.filter(|value| value.output == 0).map(|value| value.node)
}

/// Leaves a source that nothing reads, which no rule matches.
pub(super) fn erase(node: &mut Node) {
    (node.op, node.expr) = (Op::Iota, Expr::result());
    node.inputs.clear();
}

impl<'a> Rewriter<'a> {
    pub fn new(ir: Ir, can_run: &'a dyn Fn(&Node) -> bool) -> Self {
        let mut reads = vec![0; ir.nodes.len()];
        let outputs = ir.outputs.iter().filter(|(_, value)| value.output == 0);
        let outputs = outputs.map(|(_, value)| value.node);
        ir.nodes.iter().flat_map(first_outputs_read).chain(outputs).for_each(|id| reads[id] += 1);
        let replaced =
            |(id, node): (NodeId, &Node)| Some((node.input(Role::Destination)?.value.node, id));
        let overwritten_by = ir.nodes.iter().enumerate().filter_map(replaced).collect();
        let is_computed =
            ir.nodes.iter().map(|node| !node.op.is_source() && !node.writes_state()).collect();
        let (moved, sites) = Default::default();
        Self { ir, can_run, reads, is_computed, overwritten_by, moved, sites }
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.ir.nodes[id]
    }

    /// The node that computes `operand`, if that is all of its output 0 in order, under any shape.
    pub fn producer(&self, operand: &Operand) -> Option<(NodeId, &Node)> {
        let (id, node) = self.viewed(operand)?;
        let is_whole = operand.layout.is_contiguous()
            && operand.shape().elements() == node.output().shape.elements();
        is_whole.then_some((id, node))
    }

    /// Like [`producer`](Self::producer), if the rows are its rows too.
    pub fn row_producer(&self, operand: &Operand) -> Option<(NodeId, &Node)> {
        let same_rows =
            |(_, node): &(_, &Node)| node.output().shape.row_len() == operand.shape().row_len();
        self.producer(operand).filter(same_rows)
    }

    /// The node that computes the output 0 of which `operand` is any view.
    pub fn viewed(&self, operand: &Operand) -> Option<(NodeId, &Node)> {
        let Value { node: id, output } = operand.value;
        // An expression cannot round to blocks, so what is quantized stays stored.
        (output == 0 && self.is_computed[id] && !operand.dtype.is_quantized())
            .then(|| (id, self.node(id)))
    }

    /// Applies the rules at each node in turn, until none matches there.
    pub fn sweep(&mut self, rules: &[Rule]) {
        for root in 0..self.ir.nodes.len() {
            for (_, operand) in &mut self.ir.nodes[root].inputs {
                operand.value = *self.moved.get(&operand.value).unwrap_or(&operand.value);
            }
            while let Some(rewrite) = rules.iter().find_map(|rule| rule(self, root)) {
                self.apply(root, rewrite);
            }
        }
        for (_, value) in &mut self.ir.outputs {
            *value = *self.moved.get(value).unwrap_or(value);
        }
        self.moved.clear();
    }

    pub fn finish(self) -> (Ir, BTreeMap<&'static str, usize>) {
        (self.ir, self.sites)
    }

    /// Whether only `root` reads output 0 of `id`. Spares a rule from building a doomed rewrite.
    pub fn is_read_only_by(&self, id: NodeId, root: NodeId) -> bool {
        self.reads_by(id, &[root]) == self.reads[id]
    }

    fn reads_by(&self, id: NodeId, readers: &[NodeId]) -> u32 {
        let read = readers.iter().flat_map(|&reader| first_outputs_read(self.node(reader)));
        read.filter(|&read| read == id).count() as u32
    }

    /// The rewrite, if it is legal. Rules have no other way to make one.
    pub fn propose(
        &self,
        name: &'static str,
        root: NodeId,
        absorbed: &[NodeId],
        fused: Node,
    ) -> Option<Rewrite> {
        let is_private = |&id: &NodeId| {
            self.reads_by(id, absorbed) + self.reads_by(id, &[root]) == self.reads[id]
        };
        let place = self.place(root, absorbed);
        let is_legal = absorbed.iter().all(is_private)
            && !first_outputs_read(&fused).any(|id| absorbed.contains(&id))
            && (place == root || !fused.writes_state())
            && fused.inputs.iter().all(|input| self.is_readable_at(place, &fused, input))
            && (self.can_run)(&fused);
        is_legal.then(|| Rewrite { name, fused, absorbed: absorbed.into() })
    }

    /// Where the fused node goes: a second output may have readers before the root.
    fn place(&self, root: NodeId, absorbed: &[NodeId]) -> NodeId {
        absorbed.iter().copied().find(|&id| self.node(id).outputs.len() > 1).unwrap_or(root)
    }

    /// Fusion moves reads in the program order. Each must still find the value that it names.
    fn is_readable_at(
        &self,
        place: NodeId,
        fused: &Node,
        (role, operand): &(Role, Operand),
    ) -> bool {
        let updates_in_place = || {
            fused.op == Op::Map
                && matches!(role, Role::Arg(_))
                && !fused.has(Role::Rows)
                && operand.layout.same_order(&fused[Role::Destination].layout)
        };
        operand.value.node < place
            && match self.overwritten_by.get(&operand.value.node) {
                Some(&write) if write == place => *role == Role::Destination || updates_in_place(),
                Some(&write) => write > place,
                None => true,
            }
    }

    fn apply(&mut self, root: NodeId, Rewrite { name, mut fused, absorbed }: Rewrite) {
        *self.sites.entry(name).or_default() += 1;
        let parts = absorbed.iter().chain([&root]).flat_map(|&id| &self.node(id).fusions);
        fused.fusions = parts.copied().chain([name]).collect();
        fused.fusions.sort_unstable();
        fused.fusions.dedup();
        let place = self.place(root, &absorbed);
        first_outputs_read(&fused).for_each(|id| self.reads[id] += 1);
        // A producer that was recomputed, not absorbed, dies with its last reader.
        let mut dead: SmallVec<[NodeId; 8]> = absorbed.into_iter().chain([root]).collect();
        while let Some(id) = dead.pop() {
            let inputs: SmallVec<[NodeId; 8]> = first_outputs_read(self.node(id)).collect();
            erase(&mut self.ir.nodes[id]);
            for input in inputs {
                self.reads[input] -= 1;
                let may_matter = !self.is_computed[input] || self.node(input).outputs.len() > 1;
                if self.reads[input] == 0 && !may_matter {
                    dead.push(input);
                }
            }
        }
        self.ir.nodes[place] = fused;
        if place != root {
            self.reads[place] = std::mem::take(&mut self.reads[root]);
            self.moved.insert(Value::first(root), Value::first(place));
        }
    }
}
