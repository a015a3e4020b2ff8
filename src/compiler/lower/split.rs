//! Splits a node whose operand is larger than one binding, or lies in more than one shard.
//!
//! The node is halved along the axis that shrinks that operand most, and the halves are lowered
//! like any node, so they are halved again as needed. Fusion leaves such nodes alone.

use std::ops::Range;

use super::lowerer::Lowerer;
use super::{operand, shards};
use crate::compiler::fused::Node;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::expr::{Expr, Real, Step, StepId};
use crate::graph::func::Func;
use crate::graph::ir::{Operand, Role, Value, ValueType};
use crate::graph::layout::Layout;
use crate::graph::prim::{Attention, AttentionGradient, Cut, Cutter, Join, Map, Op, Primitive};

/// Each piece is a dispatch, and may be a pipeline. Planning many more would look like a hang.
const MAX_PIECES: u64 = 1 << 16;

/// The primitive's cuts that can halve this node.
fn cuts(node: &Node) -> Vec<Cut> {
    let cutter = Cutter { operands: &node.inputs, rank: node.output().shape.len() };
    let mut cuts =
        node.op.core.as_ref().map_or_else(|| Map::default().cuts(cutter), |core| core.cuts(cutter));
    for cut in &mut cuts {
        cut.axes.retain(|(role, _)| node.has(*role));
    }
    let breaks_blocks = |&(role, axis): &(Role, usize)| {
        node[role].dtype.is_quantized() && axis + 1 == node[role].shape().len()
    };
    cuts.retain(|cut| extent(cut, node) > 1 && !cut.axes.iter().any(breaks_blocks));
    cuts
}

fn extent(cut: &Cut, node: &Node) -> usize {
    let (role, axis) = cut.axes[0];
    node[role].shape()[axis]
}

/// The node on a range of the axis.
fn piece(cut: &Cut, node: &Node, range: Range<usize>) -> Node {
    let mut piece = node.clone();
    for &(role, axis) in &cut.axes {
        let whole = &node[role];
        let ratio = whole.shape()[axis] / extent(cut, node);
        let layout = whole.layout.slice(axis, range.start * ratio..range.end * ratio, 1);
        piece.set_input(role, whole.with_layout(layout));
    }
    if let Some(
        Op::Attention(Attention { scoring, .. })
        | Op::AttentionGradient(AttentionGradient { scoring, .. }),
    ) = &mut piece.op.core
        && let Some(slopes) = &mut scoring.slopes
        && let head_axis = node[Role::Query].shape().len() - 2
        && cut.axes.contains(&(Role::Query, head_axis))
    {
        let ratio = node[Role::Query].shape()[head_axis] / extent(cut, node);
        slopes.first_head += range.start * ratio;
    }
    let like_output = if node.has(Role::Rows) { Role::Arg(0) } else { Role::Destination };
    piece.outputs[0].shape = piece[like_output].shape().clone();
    piece
}

/// Builds an expression of `ARGS` arguments.
fn expression<const ARGS: usize>(build: impl FnOnce(&mut Expr, [StepId; ARGS]) -> StepId) -> Expr {
    let mut expr = Expr::default();
    let args = std::array::from_fn(|arg| expr.push(Step::Arg(arg as u8)));
    build(&mut expr, args);
    expr
}

impl Lowerer<'_> {
    pub(super) fn must_split(&self, operand: &Operand) -> bool {
        operand::least_pieces(operand, self.limits) > 1 || self.border_in(operand).is_some()
    }

    /// If the operand crosses into another shard, how many elements after its start that begins.
    fn border_in(&self, operand: &Operand) -> Option<usize> {
        operand.value.has_node().then_some(())?;
        let ValueType { dtype, shape } = match operand.value.node.checked_sub(self.ir.id_bound()) {
            Some(scratch) => &self.lowered.scratch[scratch].of,
            // A write describes what it writes, but its value is the whole state tensor.
            None => self
                .ir
                .value_type(Value { node: self.storage[operand.value.node], ..operand.value }),
        };
        // A view of the words of `I64` counts two for each element.
        let words = dtype.block_bytes() / operand.dtype.block_bytes();
        let len = shards::shard_len(*dtype, shape, self.limits)? * words;
        let span = operand.layout.span();
        Some(len - span.start % len).filter(|&distance| distance < span.len())
    }

    /// Whether the least piece of an input is too large only for the gaps in it, as a column is.
    fn is_too_sparse(&self, node: &Node, role: Role) -> bool {
        let operand = &node[role];
        let axes = cuts(node).into_iter().flat_map(|cut| cut.axes).filter(|(has, _)| *has == role);
        let least =
            axes.fold(operand.layout.clone(), |layout, (_, axis)| layout.slice(axis, 0..1, 1));
        let fits = |layout| operand::least_pieces(&operand.with_layout(layout), self.limits) == 1;
        !matches!(role, Role::Destination | Role::SecondDestination)
            && !operand.dtype.is_quantized()
            && !operand.layout.is_contiguous()
            && fits(Layout::contiguous(&least.shape))
            && !fits(least)
    }

    pub(super) fn split(&mut self, node: &Node, role: Role) -> Result<()> {
        let (operand, limits) = (&node[role], self.limits);
        let refusal = |reason: &str| {
            let (op, operand) = (node.op.name(), operand.describe());
            Error::Unsupported(format!("{op} at {}: {operand} {reason}", node.location))
        };
        let (binding, pieces) = (limits.max_binding_bytes, operand::least_pieces(operand, limits));
        // A sparse view, such as a column, has fewer pieces than its span suggests.
        if pieces.min(operand.shape().elements() as u64) > MAX_PIECES {
            return Err(refusal(&format!("takes over {MAX_PIECES} bindings of {binding} bytes")));
        }
        if self.is_too_sparse(node, role) {
            let dtype = if operand.dtype.is_integer() { DType::I32 } else { operand.dtype };
            let (mut node, dense) = (node.clone(), self.scratch(dtype, operand.shape()));
            self.compute(Expr::copy(), &[operand], &dense, &node)?;
            node.set_input(role, dense);
            return self.node(&node);
        }
        let gain = |cut: &Cut| {
            let &(_, axis) = cut.axes.iter().find(|(has, _)| *has == role)?;
            let extent = operand.shape()[axis];
            Some(((extent - 1) * operand.layout.strides[axis], extent, axis))
        };
        // Cutting along a broadcast axis shrinks nothing but the count of elements.
        let helps = |gain: &(usize, _, _)| gain.0 > 0 || operand::has_too_many_elements(operand);
        let best = cuts(node).into_iter().filter_map(|cut| Some((gain(&cut).filter(helps)?, cut)));
        let Some(((.., axis), cut)) = best.max_by_key(|((span, extent, _), _)| (*span, *extent))
        else {
            let problem = match pieces {
                1 if self.border_in(operand).is_some() => {
                    format!("lies across two buffers of {} bytes", limits.max_buffer_bytes)
                }
                1 => format!("needs scratch that does not fit in a binding of {binding} bytes"),
                _ => format!("does not fit in a binding of {binding} bytes"),
            };
            return Err(refusal(&format!("cannot be split further, and {problem}")));
        };

        let extent = extent(&cut, node);
        let stride = operand.layout.strides[axis] * (operand.shape()[axis] / extent);
        let middle = match self.border_in(operand) {
            Some(distance) => (distance / stride.max(1)).clamp(1, extent - 1),
            // Multiples of 8 keep the halves aligned for wide loads.
            None if extent > 16 => (extent / 2).next_multiple_of(8),
            None => extent / 2,
        };
        let mut halves = [piece(&cut, node, 0..middle), piece(&cut, node, middle..extent)];
        if let Some((role, positions)) =
            cut.positions.and_then(|role| Some((role, node.input(role)?)))
        {
            let shifted = self.scratch(DType::I32, positions.shape());
            // Negative positions stay negative, rather than wrap around.
            let shift = expression(|expr, [position]| {
                let [floor, middle] = [-1, middle as i32].map(|value| expr.push(Step::Int(value)));
                let position = expr.apply(Func::Max, [position, floor]);
                expr.apply(Func::Sub, [position, middle])
            });
            self.compute(shift, &[positions], &shifted, node)?;
            halves[1].set_input(role, shifted);
        }
        match cut.join {
            Join::Apart => halves.iter().try_for_each(|half| self.node(half)),
            Join::Sum => {
                let [a, b] =
                    self.redirect(&mut halves, Role::Destination, &node[Role::Destination]);
                halves.iter().try_for_each(|half| self.node(half))?;
                let sum = expression(|expr, args| expr.apply::<2>(Func::Add, args));
                self.compute(sum, &[&a, &b], &node[Role::Destination], node)
            }
            Join::Softmax => self.join_attention(node, halves),
            Join::Chain => {
                let shape = node[Role::Start].shape();
                let state = self.scratch(DType::F32, [&[1], &shape[..]].concat());
                halves[1].set_input(Role::Start, state.with_layout(Layout::contiguous(shape)));
                halves[0].set_input(Role::SecondDestination, state);
                halves.iter().try_for_each(|half| self.node(half))
            }
        }
    }

    /// Gives each half a scratch value like `like` in this role.
    fn redirect(&mut self, halves: &mut [Node; 2], role: Role, like: &Operand) -> [Operand; 2] {
        halves.each_mut().map(|half| {
            let scratch = self.scratch(like.dtype, like.shape());
            half.set_input(role, scratch.clone());
            scratch
        })
    }

    /// Weights the halves by their softmax denominators.
    fn join_attention(&mut self, node: &Node, mut halves: [Node; 2]) -> Result<()> {
        let destination = &node[Role::Destination];
        let shape = destination.shape();
        halves[1].inputs.retain(|(role, _)| *role != Role::Sinks);
        let [a, b] = self.redirect(&mut halves, Role::Destination, destination);
        let pairs = destination.with_layout(Layout::contiguous(&shape.with_row_len(2)));
        let of_halves = self.redirect(&mut halves, Role::SecondDestination, &pairs);
        halves.iter().try_for_each(|half| self.node(half))?;

        // Each row's shift and its total, repeated `len` times.
        let columns = |statistics: &Operand, len: usize| {
            [0, 1].map(|at| {
                let column = statistics.layout.slice(shape.len() - 1, at..at + 1, 1);
                let rows = column.axes().take(shape.len() - 1);
                statistics.with_layout(Layout::from_axes(rows.chain([(len, 0)]), column.offset))
            })
        };
        let [[shift_a, total_a], [shift_b, total_b]] =
            of_halves.each_ref().map(|it| columns(it, shape.row_len()));
        let blend = expression(|expr, [a, b, statistics @ ..]: [StepId; 6]| {
            let totals = rescaled_totals(expr, statistics);
            let total = expr.apply(Func::Add, totals);
            let one = expr.push(Step::Float(Real::new(1.0)));
            let divisor = expr.apply(Func::Select, [total, total, one]);
            let terms = [(a, totals[0]), (b, totals[1])].map(|(half, own)| {
                let share = expr.apply(Func::Div, [own, divisor]);
                expr.apply(Func::Mul, [half, share])
            });
            expr.apply(Func::Add, terms)
        });
        self.compute(blend, &[&a, &b, &shift_a, &total_a, &shift_b, &total_b], destination, node)?;

        let Some(joined) = node.input(Role::SecondDestination) else { return Ok(()) };
        let [[shift_a, total_a], [shift_b, total_b], [shift, total]] =
            [&of_halves[0], &of_halves[1], joined].map(|it| columns(it, 1));
        let larger = expression(|expr, shifts| expr.apply::<2>(Func::Max, shifts));
        self.compute(larger, &[&shift_a, &shift_b], &shift, node)?;
        let sum = expression(|expr, statistics| {
            let totals = rescaled_totals(expr, statistics);
            expr.apply(Func::Add, totals)
        });
        self.compute(sum, &[&shift_a, &total_a, &shift_b, &total_b], &total, node)
    }
}

/// The totals of two softmaxes, relative to the larger of their shifts.
fn rescaled_totals(
    expr: &mut Expr,
    [shift_a, total_a, shift_b, total_b]: [StepId; 4],
) -> [StepId; 2] {
    let larger = expr.apply(Func::Max, [shift_a, shift_b]);
    [(shift_a, total_a), (shift_b, total_b)].map(|(shift, total)| {
        let lag = expr.apply(Func::Sub, [shift, larger]);
        let decay = expr.apply(Func::Exp, [lag]);
        expr.apply(Func::Mul, [total, decay])
    })
}
