//! From nodes to kernel launches: which kernel, with which constants, on which bytes.
//!
//! Memory is still virtual here. A launch names byte ranges of values, and `plan` places those.

mod attention;
mod blocks;
mod conv;
mod custom;
mod elementwise;
mod epilogue;
mod expression;
mod formats;
mod index;
pub(crate) mod joint_writes;
mod kernel;
mod launch;
mod lowerer;
mod matmul;
mod occupancy;
mod operand;
mod recipe;
mod recurrent;
mod repeat;
mod reuse;
mod rnn;
mod rows;
mod shards;
mod solve;
mod sort;
mod split;
mod teams;
mod top_k;
mod variant;

pub(crate) use launch::{
    Access, Cost, Launch, Lowered, MAX_DISPATCHES, Scratch, Tunable, too_much_work,
};
use lowerer::Lowerer;
pub(crate) use shards::{Shard, shards};

use std::sync::Arc;

use crate::compiler::fused::{Ir, Node, Tail};
use crate::error::Result;
use crate::graph::ir::{Operand, Role, Value};
use crate::graph::prim::Op;
use crate::limits::Limits;
use crate::options::Options;

pub(crate) fn lower(ir: &Ir, limits: &Limits, options: &Options) -> Result<Lowered> {
    let has_work = |node: &Node| node.leaf().is_none() && !node.output().shape.is_void();
    let work = || ir.nodes().filter(|(_, node)| has_work(node));
    let limits_left: Vec<_> = work().map(|(_, node)| limits_for(node, limits)).collect();
    let mut lowerer = Lowerer::new(ir, limits, options);
    let mut nodes = work().zip(&limits_left).peekable();
    while let Some(((id, node), limits)) = nodes.next() {
        lowerer.limits = limits;
        let mut node = node.clone_with_room(node.outputs.len());
        while options.fusion
            && let Some(both) = nodes.peek().and_then(|((_, next), _)| lowerer.joined(&node, next))
        {
            node = both;
            nodes.next();
            lowerer.lowered.joint_writes += 1;
        }
        let rules: Arc<[_]> = std::mem::take(&mut node.op.rules).into();
        let (first, node) = (lowerer.lowered.launches.len(), with_destinations(node, id));
        lowerer.next = nodes.peek().map(|((_, next), _)| *next).filter(|_| options.fusion);
        lowerer.node(&node)?;
        for launch in &mut lowerer.lowered.launches[first..] {
            launch.fusions.clone_from(&rules);
        }
    }
    Ok(lowerer.lowered)
}

/// What the node's kernels may use of the device.
fn limits_for(node: &Node, limits: &Limits) -> Limits {
    custom::limits_for(node, formats::limits_left(node, limits))
}

/// From here on a node's outputs are operands too, so that a piece of it can write a part.
fn with_destinations(mut node: Node, id: usize) -> Node {
    let roles = [Role::Destination, Role::SecondDestination];
    for ((output, role), of) in (0..).zip(roles).zip(&node.outputs) {
        if !node.has(role) {
            node.inputs.push((role, Operand::whole(Value { node: id, output }, of)));
        }
    }
    node
}

/// Whether a kernel runs this fused node in one piece.
pub(crate) fn can_run(node: &Node, limits: &Limits, options: &Options) -> bool {
    let limits = &limits_for(node, limits);
    // Variants are chosen by the main operands alone, so an epilogue may bring no codebook.
    let brings_codebook = |(role, input): &(Role, Operand)| {
        matches!(role, Role::Arg(_)) && formats::shared_bytes(input.dtype) > 0
    };
    let bindings = node.inputs.len() + node.outputs.len() - usize::from(node.writes_state());
    let whole = |of| Operand::whole(Value::first(0), of);
    let outputs = node.outputs.iter().skip(usize::from(node.writes_state())).map(whole);
    let spare_bindings = (limits.max_bindings as usize).checked_sub(bindings);
    let totaled_rows = rows::totaled_rows(node);
    let has_kernel = |spare_bindings: usize| match (&node.op.core, node.op.tail) {
        (None, _) if totaled_rows.is_none() => true,
        _ if node.output().dtype.is_quantized() || node.inputs.iter().any(brings_codebook) => false,
        _ if node.op.prologue.is_some() && !rows::suits_prologue(node) => false,
        (None, _) => totaled_rows.is_some_and(|rows| rows::can_total(node, &rows, limits)),
        _ if totaled_rows.is_some() => false,
        (_, Some(Tail::Sinkhorn { .. })) => rows::can_run_sinkhorn(node[Role::X].shape()),
        (Some(core), _) => match core {
            Op::Concat(_) => elementwise::can_concat(node),
            Op::Matmul => matmul::can_run(node, spare_bindings, limits, options),
            Op::TopK(_) => top_k::can_run(node, spare_bindings, limits),
            Op::Conv(_) => conv::can_run(node, spare_bindings),
            // A long row's last launch reads two things in the place of one.
            Op::Cumsum | Op::Argsort(_) | Op::SegmentSum => spare_bindings >= 1,
            // Splitting the keys takes two more.
            Op::Attention(_) => spare_bindings >= 2,
            Op::AttentionGradient(_)
            | Op::Custom(_)
            | Op::Gather
            | Op::Hadamard
            | Op::Norm(_)
            | Op::Philox(_)
            | Op::Recurrence(_)
            | Op::Reduce(_)
            | Op::Rnn(_)
            | Op::Rope(_)
            | Op::Softmax
            | Op::SolveTri => true,
            Op::Blocks(_) | Op::JoinWords | Op::Leaf(_) | Op::Map(_) => false,
        },
    };
    spare_bindings.is_some_and(has_kernel)
        && node.inputs.iter().all(|(_, operand)| operand::fits(operand, limits))
        && outputs.into_iter().all(|output| operand::fits(&output, limits))
}

impl Lowerer<'_> {
    /// Lowers a node that has its destinations.
    fn node(&mut self, node: &Node) -> Result<()> {
        if !matches!(node.op.core, Some(Op::Matmul | Op::Attention(_))) {
            self.next = None;
        }
        // These take their operands in parts, and so need no splitting first.
        match node.op.core {
            Some(Op::Concat(concat)) => return self.concat(node, concat.axis),
            Some(Op::JoinWords) => return self.join_words(node),
            Some(Op::Rnn(cell)) => return self.rnn(node, cell),
            _ => {}
        }
        if let Some((role, _)) = node.inputs.iter().find(|(_, x)| self.must_split(x)) {
            if self.lowered.launches.len() >= MAX_DISPATCHES {
                return Err(too_much_work(format_args!("{} at {}", node.op.name(), node.location)));
            }
            self.next = None;
            return self.split(node, *role);
        }
        if let Some((activations, order)) = self.staged_by_attention(node) {
            return self.attend_and_stage(node, activations, order);
        }
        let Some(recording) = self.repeat_or_record("whole", node, []) else { return Ok(()) };
        match (&node.op.core, node.op.tail) {
            (None, _) => self.map(node),
            (_, Some(Tail::Sinkhorn { divisions, eps })) => self.sinkhorn(node, divisions, eps),
            (Some(core), _) => self.core(node, core),
        }?;
        self.keep(recording);
        Ok(())
    }

    fn core(&mut self, node: &Node, core: &Op) -> Result<()> {
        match core {
            Op::Argsort(sort) => self.argsort(node, sort.descending),
            Op::Attention(_) => self.attention(node),
            Op::AttentionGradient(gradient) => self.attention_gradient(node, gradient.of),
            Op::Blocks(blocks) => self.blocks(node, *blocks),
            Op::Conv(conv) => self.conv(node, *conv.0),
            Op::Cumsum => self.cumsum(node),
            Op::Custom(custom) => self.custom(node, custom),
            Op::Gather => self.gather(node),
            Op::Hadamard => self.hadamard(node),
            Op::Matmul => self.matmul(node),
            Op::Norm(_) | Op::Softmax => self.normalize(node),
            Op::Philox(philox) => self.philox(node, philox.word),
            Op::Recurrence(recurrence) => self.recurrence(node, recurrence.reads_first),
            Op::Reduce(reduction) => self.reduce(node, *reduction),
            Op::Rope(pairing) => self.rope(node, *pairing, node.op.norm),
            Op::SegmentSum => self.segment_sum(node),
            Op::SolveTri => self.solve_tri(node),
            Op::TopK(top) => self.top_k(node, top.k, node.op.routing()),
            Op::Concat(_) | Op::JoinWords | Op::Leaf(_) | Op::Map(_) | Op::Rnn(_) => {
                unreachable!("{core:?} has no kernel")
            }
        }
    }
}
