//! What a primitive's gradient rule works with.

use std::collections::{HashMap, HashSet};

use super::view::{self, Share};
use crate::dtype::{DType, Shape};
use crate::graph::expr::Step;
use crate::graph::func::Func;
use crate::graph::ir::{Ir, Node, NodeId, Operand, Role, Value};
use crate::graph::prim::{Leaf, Map, Op};
use crate::graph::{Checked, Graph, Tensor};

/// The values of a node.
pub(in crate::graph) fn outputs(id: NodeId, node: &Node) -> impl Iterator<Item = Value> {
    (0..node.outputs.len() as u8).map(move |output| Value { node: id, output })
}

/// The operands that a gradient could flow to.
pub(in crate::graph) fn carriers(node: &Node) -> impl Iterator<Item = &Operand> {
    let is_detach = |step: &Step| matches!(step, Step::Apply(Func::Detach, _));
    let detaches = matches!(&node.op, Op::Map(Map(expr)) if expr.steps.iter().any(is_detach));
    let operands = node.inputs.iter().map(|(_, operand)| operand);
    operands.filter(move |operand| !detaches && !operand.dtype.is_integer())
}

/// The graph as it was before the backward pass.
pub(crate) struct Forward<'g> {
    graph: &'g Graph,
    pub ir: Ir,
    pub storage: Vec<NodeId>,
}

impl<'g> Forward<'g> {
    pub fn new(graph: &'g Graph) -> Self {
        let ir = graph.builder.borrow().ir.clone();
        Self { graph, storage: ir.storage(), ir }
    }

    /// The shape in which a value is stored: for a state write, that of the whole tensor.
    pub fn shape(&self, value: Value) -> &Shape {
        &self.ir.value_type(Value { node: self.storage[value.node], ..value }).shape
    }

    pub fn describe(&self, operand: &Operand) -> String {
        let node = &self.ir[operand.value.node];
        match node.leaf().and_then(Leaf::tensor_name) {
            Some(name) => format!("{name:?}, {}", operand.describe()),
            None => format!("{}, {}", node.op.name(), operand.describe()),
        }
    }

    /// The values that `loss` depends on, by their storage, each with its newest such version.
    pub fn behind(&self, loss: Value) -> HashMap<Value, NodeId> {
        let mut reached = HashSet::from([loss]);
        let mut newest = HashMap::new();
        for (id, node) in self.ir.nodes().rev() {
            for value in outputs(id, node) {
                if reached.contains(&value) {
                    newest.entry(Value { node: self.storage[id], ..value }).or_insert(id);
                    reached.extend(carriers(node).map(|operand| operand.value));
                }
            }
        }
        newest
    }

    /// The variables, and the values that depend on them.
    pub fn ahead_of(&self, variables: impl Iterator<Item = Value>) -> HashSet<Value> {
        let mut active: HashSet<Value> = variables.collect();
        for (id, node) in self.ir.nodes() {
            if carriers(node).any(|operand| active.contains(&operand.value)) {
                let is_float = |value: &Value| !self.ir.value_type(*value).dtype.is_integer();
                active.extend(outputs(id, node).filter(is_float));
            }
        }
        active
    }

    fn as_it_was(&self, operand: &Operand) -> Tensor<'g> {
        self.graph.as_it_was(operand, self.storage[operand.value.node])
    }
}

/// What a rule sees of one node, and where it leaves the operands' gradients.
pub(crate) struct Backward<'a, 'g> {
    pub node: &'a Node,
    pub id: NodeId,
    /// The gradient of each output that has one.
    pub dy: Vec<Option<Tensor<'g>>>,
    pub forward: &'a Forward<'g>,
    pub active: &'a HashSet<Value>,
    pub shares: &'a mut HashMap<Value, Vec<Share<'g>>>,
}

impl<'g> Backward<'_, 'g> {
    pub fn graph(&self) -> &'g Graph {
        self.forward.graph
    }

    /// The `F32` gradient of output 0, as any view.
    pub fn dy(&self) -> Tensor<'g> {
        self.dy[0].unwrap_or_else(|| view::zeros(self.graph(), &self.node.output().shape))
    }

    /// An operand, with the values that the forward pass read.
    pub fn input(&self, role: Role) -> Tensor<'g> {
        self.forward.as_it_was(&self.node[role])
    }

    /// The same without the repetitions of its broadcast axes.
    pub fn distinct_input(&self, role: Role) -> Tensor<'g> {
        let operand = &self.node[role];
        self.forward.as_it_was(&operand.with_layout(operand.layout.distinct()))
    }

    /// An output of the forward pass.
    pub fn output(&self, output: u8) -> Tensor<'g> {
        let value = Value { node: self.id, output };
        self.forward.as_it_was(&Operand::whole(value, self.forward.ir.value_type(value)))
    }

    /// Whether the node has this operand, and it depends on a variable.
    pub fn wants(&self, role: Role) -> bool {
        self.node.input(role).is_some_and(|operand| self.active.contains(&operand.value))
    }

    /// Builds an operand's `F32` gradient, in its shape, if that is wanted.
    pub fn give(
        &mut self,
        role: Role,
        gradient: impl FnOnce(&Self) -> Checked<Tensor<'g>>,
    ) -> Checked<()> {
        if self.wants(role) {
            let operand = &self.node[role];
            let gradient = gradient(self)?.broadcast_to(operand.shape());
            self.add_share(operand, gradient);
        }
        Ok(())
    }

    /// The rule of a primitive that cannot be differentiated.
    pub fn has_no_gradient(&self) -> Checked<()> {
        Err(format!("{} at {} has no gradient", self.node.op.name(), self.node.location))
    }

    pub fn add_share(&mut self, operand: &Operand, gradient: Tensor<'g>) {
        self.shares.entry(operand.value).or_default().push(Share::new(operand, gradient));
    }
}

/// Derivatives are taken in `F32`, whatever the forward pass stored.
pub(in crate::graph) fn widened(x: Tensor<'_>) -> Tensor<'_> {
    x.to(DType::F32)
}
