//! Reverse-mode gradients. The backward pass is appended to the graph as ordinary ops, so it is
//! fused and planned with the rest.
//!
//! Each family's file has the rules of its primitives. A rule gives the gradient of each operand in
//! that operand's shape, and `view` carries it back to the value that the operand views.

mod attention;
mod conv;
mod custom;
mod elementwise;
mod index;
mod matmul;
mod rows;
mod view;

use std::collections::{HashMap, HashSet};

use crate::dtype::{DType, Shape};
use crate::graph::expr::Step;
use crate::graph::func::Func;
use crate::graph::ir::{Ir, Node, NodeId, Op, Operand, Reduction, Role, Value};
use crate::graph::{Checked, Graph, Tensor, require};
use view::Share;

impl Graph {
    /// The `F32` gradient of `loss`, which has one element, with respect to each variable.
    ///
    /// This adds the backward pass to the graph, as far as it lies between the variables and the
    /// loss. Gradients are ordinary tensors: they can be outputs, update state, or be part of
    /// another loss.
    ///
    /// - A variable is any float tensor: an input, a weight, state or an intermediate. The gradient
    ///   of a view is that of the elements which it shows, through whichever view they were read.
    /// - Of a state tensor, the variable is the newest version that the loss depends on. Gradients
    ///   flow through writes, and a later write does not change what the backward pass reads.
    /// - Kinks follow PyTorch. Comparisons and `floor` have a zero gradient; `round_even` and casts
    ///   between float types pass it on.
    ///
    /// It is a building error if the loss does not depend on a variable, or does so only through
    /// integers or [`detach`](Tensor::detach), or if an op on the way has no gradient.
    #[track_caller]
    pub fn gradients<'g>(&'g self, loss: Tensor<'g>, variables: &[Tensor<'g>]) -> Vec<Tensor<'g>> {
        // After an error these stand in, since they have the right shapes.
        let mut gradients = variables.to_vec();
        self.composite("gradients", || {
            gradients = differentiate(self, loss, variables)?;
            Ok(())
        });
        gradients
    }
}

/// The rule of each primitive.
fn apply_rule(step: &mut Backward<'_, '_>) -> Checked<()> {
    let node = step.node;
    match node.op {
        _ if node.output().dtype.is_quantized() => {
            Err(format!("quantizing at {} has no gradient", node.location))
        }
        Op::Map if node.writes_state() => index::write(step),
        Op::Map => elementwise::map(step),
        Op::Concat { axis } => view::concat(step, axis),
        Op::Custom(ref op) => custom::custom(step, op),
        Op::Gather => index::gather(step),
        Op::SegmentSum => index::segment_sum(step),
        Op::Reduce(Reduction::Sum) => rows::sum(step),
        Op::Reduce(Reduction::Max) => rows::max(step),
        Op::Cumsum => rows::cumsum(step),
        Op::Norm { kind, eps } => rows::norm(step, kind, eps.get()),
        Op::Softmax => rows::softmax(step),
        Op::Hadamard => step.give(Role::X, |step| Ok(step.dy().fwht())),
        Op::TopK { .. } => rows::top_k(step),
        Op::Rope { pairing, .. } => rows::rope(step, pairing),
        Op::Matmul { .. } if node.has(Role::Ids) => matmul::experts(step),
        Op::Matmul { .. } => matmul::product(step),
        Op::Attention { scoring, .. } => attention::attention(step, scoring),
        Op::Conv(ref sweeps) => conv::conv(step, **sweeps),
        _ => Err(format!("{} at {} has no gradient", node.op.name(), node.location)),
    }
}

fn differentiate<'g>(
    graph: &'g Graph,
    loss: Tensor<'g>,
    variables: &[Tensor<'g>],
) -> Checked<Vec<Tensor<'g>>> {
    let loss = graph.operand(loss)?;
    require!(
        loss.dtype.is_float() && loss.shape().elements() == 1,
        "the loss must be one float, not {}",
        loss.describe()
    );
    let forward = Forward::new(graph);
    let is_version_of = |state: NodeId, id: &NodeId| forward.storage[*id] == state;
    let last = (0..forward.storage.len()).rfind(|id| is_version_of(loss.value.node, id));
    let loss = Operand { value: Value { node: last.unwrap_or_default(), ..loss.value }, ..loss };

    let reached = forward.behind(loss.value);
    let variables = variables.iter().enumerate().map(|(number, &variable)| {
        let variable = graph.operand(variable)?;
        let what = || format!("variable {number} ({})", forward.describe(&variable));
        require!(variable.dtype.is_float(), "{} is not of a float type", what());
        require!(!variable.layout.may_overlap(), "{} shows some elements twice", what());
        let node = *reached
            .get(&Value { node: forward.storage[variable.value.node], ..variable.value })
            .ok_or_else(|| format!("the loss has no differentiable path to {}", what()))?;
        Ok(Operand { value: Value { node, ..variable.value }, ..variable })
    });
    let variables = variables.collect::<Checked<Vec<_>>>()?;

    let active = forward.ahead_of(variables.iter().map(|variable| variable.value));
    let seed = graph.constant(&[1.0_f32], loss.shape());
    let mut shares = HashMap::from([(loss.value, vec![Share::new(&loss, seed)])]);
    let mut gradients: HashMap<Value, Tensor<'g>> = HashMap::new();
    for (id, node) in forward.ir.nodes[..=loss.value.node].iter().enumerate().rev() {
        let mut dy = Vec::new();
        for value in outputs(id, node) {
            let total = |shares| view::total(graph, shares, forward.shape(value));
            dy.push(shares.remove(&value).map(total).transpose()?);
            gradients.extend(dy.last().copied().flatten().map(|gradient| (value, gradient)));
        }
        if dy.iter().any(Option::is_some) && carriers(node).any(|it| active.contains(&it.value)) {
            let (forward, active, shares) = (&forward, &active, &mut shares);
            apply_rule(&mut Backward { node, id, dy, forward, active, shares })?;
        }
    }
    let gradient_of = |variable: &Operand| match gradients.get(&variable.value) {
        Some(&whole) => view::seen_through(whole, &variable.layout),
        None => view::zeros(graph, variable.shape()),
    };
    Ok(variables.iter().map(gradient_of).collect())
}

/// The values of a node.
fn outputs(id: NodeId, node: &Node) -> impl Iterator<Item = Value> {
    (0..node.outputs.len() as u8).map(move |output| Value { node: id, output })
}

/// The operands that a gradient could flow to.
fn carriers(node: &Node) -> impl Iterator<Item = &Operand> {
    let detaches = node.expr.steps.iter().any(|step| matches!(step, Step::Apply(Func::Detach, _)));
    let operands = node.inputs.iter().map(|(_, operand)| operand);
    operands.filter(move |operand| !detaches && !operand.dtype.is_integer())
}

/// The graph as it was before the backward pass.
struct Forward<'g> {
    graph: &'g Graph,
    ir: Ir,
    storage: Vec<NodeId>,
}

impl<'g> Forward<'g> {
    fn new(graph: &'g Graph) -> Self {
        let ir = graph.built();
        Self { graph, storage: ir.storage(), ir }
    }

    /// The shape in which a value is stored: for a state write, that of the whole tensor.
    fn shape(&self, value: Value) -> &Shape {
        &self.ir.value_type(Value { node: self.storage[value.node], ..value }).shape
    }

    fn describe(&self, operand: &Operand) -> String {
        match &self.ir.nodes[operand.value.node].op {
            Op::Input(name) | Op::Weight(name) | Op::State(name) => {
                format!("{name:?}, {}", operand.describe())
            }
            op => format!("{}, {}", op.name(), operand.describe()),
        }
    }

    /// The values that `loss` depends on, by their storage, each with its newest such version.
    fn behind(&self, loss: Value) -> HashMap<Value, NodeId> {
        let mut reached = HashSet::from([loss]);
        let mut newest = HashMap::new();
        for (id, node) in self.ir.nodes.iter().enumerate().rev() {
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
    fn ahead_of(&self, variables: impl Iterator<Item = Value>) -> HashSet<Value> {
        let mut active: HashSet<Value> = variables.collect();
        for (id, node) in self.ir.nodes.iter().enumerate() {
            if carriers(node).any(|operand| active.contains(&operand.value)) {
                let is_float = |value: &Value| !self.ir.value_type(*value).dtype.is_integer();
                active.extend(outputs(id, node).filter(is_float));
            }
        }
        active
    }

    fn recall(&self, operand: &Operand) -> Tensor<'g> {
        self.graph.recall(operand, self.storage[operand.value.node])
    }
}

/// What a rule sees of one node, and where it leaves the operands' gradients.
struct Backward<'a, 'g> {
    node: &'a Node,
    id: NodeId,
    /// The gradient of each output that has one.
    dy: Vec<Option<Tensor<'g>>>,
    forward: &'a Forward<'g>,
    active: &'a HashSet<Value>,
    shares: &'a mut HashMap<Value, Vec<Share<'g>>>,
}

impl<'g> Backward<'_, 'g> {
    fn graph(&self) -> &'g Graph {
        self.forward.graph
    }

    /// The `F32` gradient of output 0, as any view.
    fn dy(&self) -> Tensor<'g> {
        self.dy[0].unwrap_or_else(|| view::zeros(self.graph(), &self.node.output().shape))
    }

    /// An operand, with the values that the forward pass read.
    fn input(&self, role: Role) -> Tensor<'g> {
        self.forward.recall(&self.node[role])
    }

    /// The same without the repetitions of its broadcast axes.
    fn distinct_input(&self, role: Role) -> Tensor<'g> {
        let operand = &self.node[role];
        self.forward.recall(&operand.with_layout(operand.layout.distinct()))
    }

    /// An output of the forward pass.
    fn output(&self, output: u8) -> Tensor<'g> {
        let value = Value { node: self.id, output };
        self.forward.recall(&Operand::whole(value, self.forward.ir.value_type(value)))
    }

    /// Whether the node has this operand, and it depends on a variable.
    fn wants(&self, role: Role) -> bool {
        self.node.input(role).is_some_and(|operand| self.active.contains(&operand.value))
    }

    /// Builds an operand's `F32` gradient, in its shape, if that is wanted.
    fn give(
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

    fn add_share(&mut self, operand: &Operand, gradient: Tensor<'g>) {
        self.shares.entry(operand.value).or_default().push(Share::new(operand, gradient));
    }
}

/// Derivatives are taken in `F32`, whatever the forward pass stored.
fn widened(x: Tensor<'_>) -> Tensor<'_> {
    x.to(DType::F32)
}
