//! What is still elementwise after chains and epilogues is computed where it is read, through any
//! view: a slice, a transpose or a broadcast. Lookups count as elementwise here, and so do sums that
//! are short or that go back to the elements of their rows.

use super::elementwise::{Arguments, is_arg, rounded_like};
use super::engine::{Rewrite, Rewriter};
use crate::compiler::fused::{Fused, Node};
use crate::dtype::DType;
use crate::graph::expr::{Expr, MAX_STEPS, Reduction, Step, StepId};
use crate::graph::func::Func;
use crate::graph::ir::{NodeId, Operand, Role, Value, ValueType};
use crate::graph::layout::Layout;
use crate::graph::prim::{Fusion, Op};

/// A value may be computed again for each element that shows it, if that takes so few functions
/// that memory still bounds the kernel, or if there are so few elements that a barrier costs more.
const CHEAP_FUNCTIONS: usize = 12;
const FEW_ELEMENTS: usize = 1 << 16;
const MAX_TERMS: usize = 8;

/// A `Map`, a `Gather` or a `Reduce` joins the expression that reads it.
pub(super) fn argument(graph: &Rewriter<'_>, root: NodeId) -> Option<Rewrite> {
    let reader = graph.node(root);
    let args = reader.inputs.iter().filter(|(role, _)| is_arg(*role));
    let mut ids: Vec<NodeId> = args.filter_map(|(_, arg)| Some(graph.viewed(arg)?.0)).collect();
    ids.sort_unstable();
    ids.dedup();
    ids.into_iter().find_map(|id| {
        let name = match graph.node(id).op.core {
            None => "elementwise_view",
            Some(Op::Gather) => "elementwise_lookup",
            Some(Op::Reduce(_)) => "elementwise_row_total",
            _ => return None,
        };
        graph.propose(name, root, &[id], inlined(graph, root, reader, id)?)
    })
}

/// An op on rows computes its own `X`.
pub(super) fn prologue(graph: &Rewriter<'_>, root: NodeId) -> Option<Rewrite> {
    let reader = graph.node(root);
    (reader.op.fusion() == Fusion::PrologueAndEpilogue && reader.op.prologue.is_none())
        .then_some(())?;
    let x = &reader[Role::X];
    let (id, _) = graph.viewed(x)?;
    let dtype = x.dtype.number_type();
    let output = ValueType { dtype, shape: x.shape().clone() };
    let copy = Node::new(Expr::copy(), vec![(Role::Arg(0), x.clone())], output, reader.location);
    let map = inlined(graph, root, &copy, id).filter(|map| !has_totals(map))?;

    let mut fused = reader.with_x(Operand { value: Value::PROLOGUE, dtype, ..x.clone() });
    fused.inputs.extend(map.inputs.into_iter().map(|(role, operand)| match role {
        Role::Arg(number) => (Role::PrologueArg(number), operand),
        Role::Table(number) => (Role::PrologueTable(number), operand),
        _ => unreachable!("a copy has no {role:?}"),
    }));
    fused.op.prologue = Some(Box::new(map.op.epilogue));
    graph.propose("elementwise_prologue", root, &[id], fused)
}

/// A `Gather` computes its own ids.
pub(super) fn ids(graph: &Rewriter<'_>, root: NodeId) -> Option<Rewrite> {
    let gather = graph.node(root);
    gather.op.is(&Op::Gather).then_some(())?;
    let (id, _) = graph.viewed(&gather[Role::Ids])?;
    let elements = gather.output().shape.elements();
    // Long entries are worth the wide loads of the kernel for them.
    (elements <= FEW_ELEMENTS.max(3 * gather[Role::Ids].shape().elements())).then_some(())?;
    graph.propose("elementwise_lookup", root, &[id], inlined(graph, root, &as_map(gather)?, id)?)
}

/// A sum of a few terms becomes additions, which the terms can then join.
pub(super) fn short_sum(graph: &Rewriter<'_>, root: NodeId) -> Option<Rewrite> {
    let sum = graph.node(root);
    (sum.op.is(&Op::Reduce(Reduction::Sum)) && sum.op.prologue.is_none()).then_some(())?;
    let rows = &sum[Role::X];
    let (axis, len) = (rows.shape().len() - 1, rows.shape().row_len());
    (len <= MAX_TERMS).then_some(())?;
    let mut builder = Builder::default();
    let terms = (0..len).map(|i| rows.with_layout(rows.layout.slice(axis, i..i + 1, 1)));
    let terms: Vec<StepId> = terms.map(|term| builder.read(&term)).collect();
    let total = terms.into_iter().reduce(|a, b| builder.expr.apply(Func::Add, [a, b]))?;
    let fused = builder.into_map(sum, total)?;
    graph.propose("elementwise_sum", root, &[], fused)
}

/// A `Map` with the value of `node`, if there is one.
fn as_map(node: &Node) -> Option<Node> {
    if !node.op.is(&Op::Gather) {
        return node.op.is_elementwise().then(|| node.clone());
    }
    let (table, ids) = (&node[Role::X], &node[Role::Ids]);
    (!table.dtype.is_quantized()).then_some(())?;
    let (batches, count, entries) = (ids.shape()[0], ids.shape()[1], table.shape()[1]);
    let len = table.shape().elements() / batches / entries;
    let first_entry = Layout::from_axes([(batches, entries * len), (count, 0), (len, 1)], 0);
    let each_id = Layout::from_axes(ids.layout.axes().chain([(len, 0)]), ids.layout.offset);

    let mut builder = Builder::default();
    let id = builder.read(&ids.with_layout(each_id));
    let start =
        builder.read(&Operand { value: Value::POSITIONS, dtype: DType::I32, layout: first_entry });
    let found = builder.look_up(table, id, start);
    builder.into_map(node, found)
}

fn has_totals(node: &Node) -> bool {
    node.op.epilogue.total_lens().next().is_some()
}

/// The prologue of `node` as a `Map`, which without one copies `X`.
pub(super) fn map_of_x(node: &Node) -> Node {
    let x = &node[Role::X];
    let output = ValueType { dtype: x.dtype, shape: x.shape().clone() };
    let copy = Node::new(Expr::copy(), vec![(Role::Arg(0), x.clone())], output, node.location);
    let Some(prologue) = &node.op.prologue else { return copy };
    let inputs = node.inputs.iter().filter_map(|(role, operand)| match *role {
        Role::PrologueArg(number) => Some((Role::Arg(number), operand.clone())),
        Role::PrologueTable(number) => Some((Role::Table(number), operand.clone())),
        _ => None,
    });
    Node { inputs: inputs.collect(), op: Expr::clone(prologue).into(), ..copy }
}

/// `node` with the arguments of its expression as `view` of its result would show them.
fn with_args_through(node: &Node, view: &Layout) -> Option<Node> {
    let mut seen = node.clone();
    for (_, arg) in seen.inputs.iter_mut().filter(|(role, _)| is_arg(*role)) {
        if arg.dtype.is_quantized() {
            // Blocks can be read only in whole rows, so only a view of everything will do.
            view.same_order(&Layout::contiguous(arg.shape())).then_some(())?;
        } else {
            arg.layout = view.through(&arg.layout)?;
        }
    }
    Some(seen)
}

/// A `Map` whose elements are those of this view of `node`, if there is one.
fn map_of_view(node: &Node, view: &Layout) -> Option<Node> {
    let Some(Op::Reduce(reduction)) = node.op.core else {
        let map = as_map(node)?;
        // A total needs its rows whole and in their places.
        let is_whole = view.same_order(&Layout::contiguous(&map.output().shape));
        return with_args_through(&map, view).filter(|_| is_whole || !has_totals(&map));
    };
    let x = &node[Role::X];
    let (rows, len) = (x.shape().rows(), x.shape().row_len());
    let is_spread = view.same_order(&Layout::from_axes([(rows, 1), (len, 0)], 0));
    (is_spread && x.dtype.is_float()).then_some(())?;
    let mut builder = Builder::default();
    let of = builder.append(&map_of_x(node), |_| None);
    let total = builder.expr.push(Step::Total { reduction, len: len.try_into().ok()?, of });
    builder.into_map(&with_args_through(node, view)?, total)
}

/// `reader`, which stands at `root`, with each of its views of node `id` computed in place.
fn inlined(graph: &Rewriter<'_>, root: NodeId, reader: &Node, id: NodeId) -> Option<Node> {
    graph.is_read_only_by(id, root).then_some(())?;
    let producer = graph.node(id);
    let shows_it = |(role, arg): &&(Role, Operand)| is_arg(*role) && arg.value == Value::first(id);
    let views: Vec<_> = reader.inputs.iter().filter(shows_it).collect();
    let computed = views.len().saturating_mul(reader.output().shape.elements());
    let is_work = |step: &&Step| matches!(step, Step::Apply(..) | Step::Lookup { .. });
    let is_worth_it = computed <= FEW_ELEMENTS.max(producer.output().shape.elements())
        || producer.op.epilogue.steps.iter().filter(is_work).count() <= CHEAP_FUNCTIONS;
    (is_worth_it && views.len() * producer.op.epilogue.steps.len() <= MAX_STEPS).then_some(())?;

    let mut builder = Builder::default();
    let mut values = Vec::new();
    for (role, view) in views {
        let value = builder.append(&map_of_view(producer, &view.layout)?, |_| None);
        values.push((*role, rounded_like(producer, &mut builder.expr, value)));
    }
    let last = builder.append(reader, |leaf| {
        let Step::Arg(arg) = *leaf else { return None };
        values.iter().find(|(role, _)| *role == Role::Arg(arg)).map(|&(_, value)| value)
    });
    builder.finish(reader, last)
}

/// An expression under construction, with the operands that it reads.
#[derive(Default)]
struct Builder {
    expr: Expr,
    args: Arguments,
    tables: Vec<Operand>,
}

impl Builder {
    fn read(&mut self, operand: &Operand) -> StepId {
        self.args.read(&mut self.expr, operand)
    }

    fn look_up(&mut self, table: &Operand, id: StepId, start: StepId) -> StepId {
        let table = table_number(&mut self.tables, table);
        self.expr.push(Step::Lookup { table, id, start })
    }

    /// Appends the expression of `node`, of which `known` may have the values of some leaves.
    fn append(&mut self, node: &Node, known: impl Fn(&Step) -> Option<StepId>) -> StepId {
        let Self { expr, args, tables } = self;
        expr.inline(&node.op.epilogue, |expr, leaf| {
            known(leaf).unwrap_or_else(|| match *leaf {
                Step::Arg(arg) => args.read(expr, &node[Role::Arg(arg)]),
                Step::Lookup { table, id, start } => {
                    let table = table_number(tables, &node[Role::Table(table)]);
                    expr.push(Step::Lookup { table, id, start })
                }
                _ => expr.push(*leaf),
            })
        })
    }

    /// A `Map` that goes on from `result` as `node` does from that of its op.
    fn into_map(mut self, node: &Node, result: StepId) -> Option<Node> {
        let last = self.append(node, |leaf| matches!(leaf, Step::Result(_)).then_some(result));
        let mut map = self.finish(node, last)?;
        (map.op.prologue, map.op.core) = (None, None);
        map.inputs.retain(|(role, _)| !role.gives_x() && *role != Role::Ids);
        Some(map)
    }

    /// `node` with this expression, whose value is the step `last`.
    fn finish(self, node: &Node, last: StepId) -> Option<Node> {
        let Self { expr, args, tables } = self;
        (last == expr.last() && expr.steps.len() <= MAX_STEPS).then_some(())?;
        let is_kept = |(role, _): &&(Role, Operand)| !matches!(role, Role::Arg(_) | Role::Table(_));
        let kept = node.inputs.iter().filter(is_kept).cloned();
        let inputs = kept.chain(args.into_inputs()).chain((0..).map(Role::Table).zip(tables));
        let (op, outputs) = (Fused { epilogue: expr, ..node.op.clone() }, node.outputs.clone());
        Some(Node { op, inputs: inputs.collect(), outputs, location: node.location })
    }
}

fn table_number(tables: &mut Vec<Operand>, table: &Operand) -> u8 {
    let known = tables.iter().position(|known| known == table);
    known.unwrap_or_else(|| {
        tables.push(table.clone());
        tables.len() - 1
    }) as u8
}
