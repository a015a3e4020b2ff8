//! The rewrite engine. A rule only recognizes a pattern and builds the node that replaces it.
//! Whether that is legal is decided here, once for all rules.

use std::collections::{BTreeMap, HashMap, HashSet};

use foldhash::fast::RandomState;
use smallvec::SmallVec;

use crate::compiler::fused::{Ir, Node};
use crate::dtype::ShortVec;
use crate::graph::ir::{NodeId, Operand, Role, Value};

/// Looks for a pattern that ends at the given node, the root.
pub(super) type Rule = fn(&Rewriter<'_>, NodeId) -> Option<Rewrite>;

pub(super) struct Rewrite {
    name: &'static str,
    /// Its output 0 has the elements of the root's.
    fused: Node,
    /// The pattern's other nodes. Nothing outside the pattern may need their output 0. One with
    /// a second output must be the fused node's own op, whose place it then takes.
    absorbed: ShortVec<NodeId, 4>,
}

pub(super) struct Rewriter<'a> {
    pub ir: &'a mut Ir,
    can_run: &'a dyn Fn(&Node) -> bool,
    /// How often each rule has applied.
    sites: &'a mut BTreeMap<&'static str, usize>,
    /// For each id, whether the node makes a value of its own: it is neither a leaf nor a state write.
    is_computed: Vec<bool>,
    /// The graph's outputs.
    exported: HashSet<Value, RandomState>,
    /// For each version of a state tensor, the node that replaces it.
    overwritten_by: HashMap<Value, NodeId, RandomState>,
}

impl<'a> Rewriter<'a> {
    pub fn new(
        ir: &'a mut Ir,
        can_run: &'a dyn Fn(&Node) -> bool,
        sites: &'a mut BTreeMap<&'static str, usize>,
    ) -> Self {
        let exported = ir.outputs.iter().map(|(_, value)| *value).collect();
        let (mut is_computed, mut overwritten_by) =
            (vec![false; ir.id_bound()], HashMap::default());
        for (id, node) in ir.nodes() {
            match node.input(Role::Destination) {
                Some(old) => _ = overwritten_by.insert(old.value, id),
                None => is_computed[id] = node.leaf().is_none(),
            }
        }
        Self { ir, can_run, sites, is_computed, exported, overwritten_by }
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.ir[id]
    }

    /// The node that computes `operand`, if that is all of its output 0 in order, under any shape.
    pub fn producer(&self, operand: &Operand) -> Option<(NodeId, &Node)> {
        let (id, node) = self.viewed(operand)?;
        let is_whole = operand.shape().elements() == node.output().shape.elements()
            && operand.layout.is_contiguous();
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
        (output == 0 && *self.is_computed.get(id)?).then_some(())?;
        // An expression cannot round to blocks, so what is quantized stays stored.
        (!operand.dtype.is_quantized()).then(|| (id, self.node(id)))
    }

    /// Applies the rules at each node in turn, until none matches there.
    pub fn sweep(&mut self, rules: &[Rule]) {
        for root in 0..self.ir.id_bound() {
            while self.ir.get(root).is_some_and(|node| !node.inputs.is_empty())
                && let Some(rewrite) = rules.iter().find_map(|rule| rule(self, root))
            {
                self.apply(root, rewrite);
            }
        }
    }

    /// Whether only `root` reads output 0 of `id`. Spares a rule from building a doomed rewrite.
    pub fn is_read_only_by(&self, id: NodeId, root: NodeId) -> bool {
        self.has_only_readers(id, |reader| reader == root)
    }

    fn has_only_readers(&self, id: NodeId, is_expected: impl FnMut(NodeId) -> bool) -> bool {
        let value = Value::first(id);
        self.ir.readers(value).all(is_expected) && !self.exported.contains(&value)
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
            self.has_only_readers(id, |reader| reader == root || absorbed.contains(&reader))
        };
        let place = self.place(root, absorbed);
        let is_legal = absorbed.iter().all(is_private)
            && !fused.values_read().any(|it| it.output == 0 && absorbed.contains(&it.node))
            && (place == root || !fused.writes_state())
            && fused.inputs.iter().all(|input| self.is_readable_at(place, &fused, input))
            && (self.can_run)(&fused);
        is_legal.then(|| Rewrite { name, fused, absorbed: absorbed.iter().copied().collect() })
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
            fused.op.is_elementwise()
                && matches!(role, Role::Arg(_))
                && !fused.has(Role::Rows)
                && operand.layout.same_order(&fused[Role::Destination].layout)
        };
        (operand.value.node < place || !operand.value.has_node())
            && match self.overwritten_by.get(&operand.value) {
                Some(&write) if write == place => *role == Role::Destination || updates_in_place(),
                Some(&write) => write > place,
                None => true,
            }
    }

    fn apply(&mut self, root: NodeId, Rewrite { name, mut fused, absorbed }: Rewrite) {
        *self.sites.entry(name).or_default() += 1;
        let parts = absorbed.iter().chain([&root]).flat_map(|&id| &self.node(id).op.rules);
        fused.op.rules = parts.copied().chain([name]).collect();
        fused.op.rules.sort_unstable();
        fused.op.rules.dedup();

        let place = self.place(root, &absorbed);
        let mut replaced = absorbed;
        replaced.push(root);
        let mut let_go = SmallVec::<[Value; 8]>::new();
        replaced.iter().flat_map(|&id| self.node(id).values_read()).for_each(|it| let_go.push(it));
        self.ir.replace(place, fused);
        replaced
            .iter()
            .filter(|&&id| id != place && id != root)
            .for_each(|&id| self.ir.discard(id));
        if place != root {
            let (old, new) = (Value::first(root), Value::first(place));
            self.ir.redirect(old, new);
            self.ir.discard(root);
            if self.exported.remove(&old) {
                self.exported.insert(new);
            }
        }
        // A producer that was computed again, not absorbed, dies with its last reader.
        while let Some(Value { node: id, .. }) = let_go.pop() {
            let is_plain =
                |node: &&Node| id != place && self.is_computed[id] && node.outputs.len() == 1;
            if let Some(node) = self.ir.get(id).filter(is_plain)
                && self.has_only_readers(id, |_| false)
            {
                let_go.extend(node.values_read());
                self.ir.discard(id);
            }
        }
    }
}
