//! Elementwise work joins the node before it: another `Map` makes a chain, any other op an
//! epilogue. A state write is a `Map` too, so results go straight to their destination.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::engine::{Rewrite, Rewriter};
use crate::compiler::fused::{Fused, Node};
use crate::dtype::{DType, ShortVec};
use crate::graph::expr::{Expr, MAX_STEPS, Step, StepId};
use crate::graph::func::Func;
use crate::graph::ir::{NodeId, Operand, Role};
use crate::graph::prim::{Fusion, Norm, NormKind, Op};

pub(super) fn chain(graph: &Rewriter<'_>, root: NodeId) -> Option<Rewrite> {
    absorb(graph, root, |producer| producer.op.is_elementwise().then_some("elementwise_chain"))
}

pub(super) fn epilogue(graph: &Rewriter<'_>, root: NodeId) -> Option<Rewrite> {
    let consumer = graph.node(root);
    let multiplies =
        || consumer.op.epilogue.steps.iter().any(|step| matches!(step, Step::Apply(Func::Mul, _)));
    absorb(graph, root, |producer| {
        let Fused { core, norm, tail, .. } = &producer.op;
        (producer.op.fusion() >= Fusion::Epilogue).then_some(())?;
        Some(match core.as_ref()? {
            Op::Concat(_) => "concat_in_place",
            Op::Matmul => "matmul_epilogue",
            Op::Conv(_) => "conv_epilogue",
            Op::Norm(Norm { kind: NormKind::Rms, .. }) if multiplies() => "rms_norm_mul",
            Op::Rope(_) if consumer.has(Role::Rows) && norm.is_some() => {
                "rms_norm_mul_rope_set_rows"
            }
            Op::Rope(_) if consumer.has(Role::Rows) => "rope_set_rows",
            Op::TopK(_) if tail.is_some() => "topk_moe_scale",
            _ => "elementwise_epilogue",
        })
    })
}

/// Fuses the root, a `Map`, with a producer for which `rule_name` gives a name.
fn absorb(
    graph: &Rewriter<'_>,
    root: NodeId,
    rule_name: impl Fn(&Node) -> Option<&'static str>,
) -> Option<Rewrite> {
    let consumer = graph.node(root);
    let mut producers = private_producers(graph, root);
    // A lookup can still join the expression later, which no other op can.
    producers.sort_by_key(|&id| graph.node(id).op.is(&Op::Gather));
    producers.iter().find_map(|&id| {
        let producer = graph.node(id);
        let name = rule_name(producer)?;
        graph.propose(name, root, &[id], compose(consumer, &[(id, producer)])?)
    })
}

/// The nodes whose whole output is an argument of the root, a `Map`, and of nothing else.
///
/// The latest comes first: the other arguments are the likeliest to be ready before it starts.
pub(super) fn private_producers(graph: &Rewriter<'_>, root: NodeId) -> ShortVec<NodeId, 4> {
    let consumer = graph.node(root);
    let mut ids = ShortVec::default();
    if consumer.op.is_elementwise() {
        for (_, operand) in consumer.inputs.iter().filter(|(role, _)| is_arg(*role)) {
            if let Some((id, _)) = graph.producer(operand)
                && !ids.contains(&id)
                && graph.is_read_only_by(id, root)
            {
                ids.push(id);
            }
        }
        ids.sort_unstable_by_key(|&id| Reverse(id));
    }
    ids
}

pub(super) fn is_arg(role: Role) -> bool {
    matches!(role, Role::Arg(_))
}

/// The first producer's op, with an expression that goes on through the consumer's. Producer
/// `i`'s result becomes `Result(i)`.
pub(super) fn compose(consumer: &Node, producers: &[(NodeId, &Node)]) -> Option<Node> {
    let steps: usize = producers.iter().map(|(_, producer)| producer.op.epilogue.steps.len()).sum();
    let steps = steps + consumer.op.epilogue.steps.len();
    if steps > MAX_STEPS {
        return None;
    }
    let mut args = Arguments::default();
    let mut expr = Expr::default();
    expr.steps.reserve(steps);
    let mut values = ShortVec::<(NodeId, StepId), 2>::default();
    for (index, &(id, producer)) in (0..).zip(producers) {
        let value = expr.inline(&producer.op.epilogue, |expr, leaf| match *leaf {
            Step::Arg(arg) => args.read(expr, &producer[Role::Arg(arg)]),
            Step::Result(result) => expr.push(Step::Result(result + index)),
            _ => unreachable!("a leaf is an argument or a result"),
        });
        values.push((id, rounded_like(producer, &mut expr, value)));
    }
    let last = expr.inline(&consumer.op.epilogue, |expr, leaf| {
        let Step::Arg(arg) = *leaf else { unreachable!("a Map has no result") };
        let operand = &consumer[Role::Arg(arg)];
        let is_whole = operand.value.output == 0 && operand.layout.is_contiguous();
        match values.iter().find(|(id, _)| is_whole && *id == operand.value.node) {
            Some(&(_, value)) => value,
            None => args.read(expr, operand),
        }
    });
    // A consumer that ends in a leaf is a copy, of the one producer's last step.
    debug_assert_eq!(last, expr.last());

    let (_, first) = producers[0];
    let others = first.inputs.iter().chain(&consumer.inputs).filter(|(role, _)| !is_arg(*role));
    let mut outputs = first.outputs.clone();
    outputs[0].dtype = consumer.output().dtype;
    if outputs[0].dtype.is_quantized() && !consumer.writes_state() {
        // Blocks are laid out by rows.
        outputs[0].shape = consumer.output().shape.clone();
    }
    let mut inputs = Vec::with_capacity(others.clone().count() + args.0.len());
    inputs.extend(others.cloned());
    inputs.extend(args.into_inputs());
    let Fused { norm, ref core, tail, .. } = first.op;
    let op = Fused { norm, core: core.clone(), tail, ..expr.into() };
    Some(Node { op, inputs, outputs, location: first.location })
}

/// `value` as the store of `producer`, which is fused away, would have rounded it.
pub(super) fn rounded_like(producer: &Node, expr: &mut Expr, value: StepId) -> StepId {
    match producer.output().dtype {
        dtype @ (DType::F16 | DType::BF16) => expr.push(Step::Cast(dtype, value)),
        DType::U8 => {
            [(Func::Max, 0), (Func::Min, 255)].into_iter().fold(value, |x, (func, end)| {
                let end = expr.push(Step::Int(end));
                expr.apply(func, [x, end])
            })
        }
        _ => value,
    }
}

/// The distinct operands of an expression under construction, with the step that reads each.
#[derive(Default)]
pub(super) struct Arguments(SmallVec<[(Operand, StepId); 4]>);

impl Arguments {
    pub fn into_inputs(self) -> impl Iterator<Item = (Role, Operand)> {
        (0..).map(Role::Arg).zip(self.0.into_iter().map(|(operand, _)| operand))
    }

    pub fn read(&mut self, expr: &mut Expr, operand: &Operand) -> StepId {
        let is_same = |known: &Operand| {
            known.value == operand.value && known.layout.same_order(&operand.layout)
        };
        if let Some(&(_, step)) = self.0.iter().find(|(known, _)| is_same(known)) {
            return step;
        }
        let step = expr.push(Step::Arg(self.0.len() as u8));
        self.0.push((operand.clone(), step));
        step
    }
}

/// An operand of a single function.
#[derive(Clone, Copy)]
pub(super) enum Term<'a> {
    Result,
    Tensor(&'a Operand),
    Float(f32),
}

/// The operands, if the node's expression is one call of `func` that is stored as plain `F32`.
pub(super) fn call<const ARITY: usize>(node: &Node, func: Func) -> Option<[Term<'_>; ARITY]> {
    let Step::Apply(called, args) = node.op.epilogue.step(node.op.epilogue.last()) else {
        return None;
    };
    if *called != func || node.output().dtype != DType::F32 || node.writes_state() {
        return None;
    }
    let term = |&step: &StepId| match *node.op.epilogue.step(step) {
        Step::Result(0) => Some(Term::Result),
        Step::Arg(arg) => Some(Term::Tensor(&node[Role::Arg(arg)])),
        Step::Float(value) => Some(Term::Float(value.get())),
        _ => None,
    };
    let mut terms = [Term::Result; ARITY];
    for (slot, step) in terms.iter_mut().zip(<&[StepId; ARITY]>::try_from(&args[..]).ok()?) {
        *slot = term(step)?;
    }
    Some(terms)
}

/// Whether the node stores its op's result as it is.
pub(super) fn is_plain(node: &Node) -> bool {
    node.op.epilogue == Expr::result() && node.output().dtype == DType::F32 && !node.writes_state()
}
