//! The LSTM and the GRU.
//!
//! A small cell runs many steps in one dispatch, with a workgroup for each sequence. A large one
//! needs all cores for its product, and takes two dispatches for each step.

use std::ops::Range;

use super::kernel::{Kernel, threads_up_to};
use super::launch::{Cost, MAX_DISPATCHES, too_much_work};
use super::lowerer::{Lowerer, helper};
use super::operand::device_bytes;
use super::recipe::{File, wgsl};
use crate::compiler::fused::Node;
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::expr::Expr;
use crate::graph::ir::{Operand, Role};
use crate::graph::layout::Layout;
use crate::graph::prim::{Op, Rnn};

/// The most weights that one core may read in a step. From its cache, that takes it about as long
/// as the two barriers of a step with a product.
const MAX_WEIGHTS_PER_CORE: usize = 1 << 17;

/// Lavapipe ends a thread's loops after 65,535 iterations in all.
const MAX_ITERATIONS: usize = 60_000;

/// The node on a range of its steps, which starts from the result of the step before.
fn piece(node: &Node, steps: Range<usize>) -> Node {
    let mut piece = node.clone();
    let part = |role, steps| node[role].with_layout(node[role].layout.slice(0, steps, 1));
    if steps.start > 0 {
        let before = part(Role::Destination, steps.start - 1..steps.start);
        let state = Layout::from_axes(before.layout.axes().skip(1), before.layout.offset);
        piece.set_input(Role::Start, before.with_layout(state));
    }
    for role in [Role::X, Role::Destination] {
        piece.set_input(role, part(role, steps.clone()));
    }
    piece.outputs[0].shape = piece[Role::Destination].shape().clone();
    piece
}

impl Lowerer<'_> {
    pub(super) fn rnn(&mut self, node: &Node, cell: Rnn) -> Result<()> {
        let [steps, ..] = node[Role::X].shape().last_axes::<3>();
        let transposed = self.transposed_weight(node)?;
        let at_once = if transposed.is_some() { self.steps_at_once(node) } else { 1 };
        let mut done = 0;
        while done < steps {
            if self.lowered.launches.len() >= MAX_DISPATCHES {
                return Err(too_much_work(format_args!("rnn at {}", node.location)));
            }
            let mut count = at_once.min(steps - done);
            while count > 1 && self.unbindable(&piece(node, done..done + count)).is_some() {
                count /= 2;
            }
            let piece = piece(node, done..done + count);
            match (self.unbindable(&piece), &transposed) {
                (Some(role), _) => self.split(&piece, role)?,
                (None, Some(weight)) => self.many_steps(&piece, cell, weight)?,
                (None, None) => self.one_step(&piece, cell)?,
            }
            done += count;
        }
        Ok(())
    }

    /// An operand that needs more than one binding. The weight may, since a product splits it.
    fn unbindable(&self, node: &Node) -> Option<Role> {
        let mut operands = node.inputs.iter().filter(|(role, _)| *role != Role::Weight);
        operands.find(|(_, operand)| self.must_split(operand)).map(|(role, _)| *role)
    }

    /// The weight as `F32 (H, G * H)`, if the cell is small enough to run many steps at once.
    fn transposed_weight(&mut self, node: &Node) -> Result<Option<Operand>> {
        let ([steps, sequences, _], weight) =
            (node[Role::X].shape().last_axes(), &node[Role::Weight]);
        let ([width, len], limits) = (weight.shape().last_axes(), self.limits);
        let per_core =
            sequences.div_ceil(limits.compute_units as usize).saturating_mul(width * len);
        if steps == 1
            || per_core > MAX_WEIGHTS_PER_CORE
            || len > threads_up_to(256, limits) as usize
        {
            return Ok(None);
        }
        let transposed = self.scratch(DType::F32, [len, width]);
        if self.must_split(&transposed) {
            self.lowered.scratch.pop();
            return Ok(None);
        }
        let view = transposed.with_layout(transposed.layout.permute(&[1, 0]));
        self.compute(Expr::copy(), &[weight], &view, node)?;
        Ok(Some(transposed))
    }

    /// A workgroup cannot be cut in two, so its steps must fit in one submission.
    fn steps_at_once(&self, node: &Node) -> usize {
        let ([width, len], limits) = (node[Role::Weight].shape().last_axes(), self.limits);
        let core_flops = limits.flops_per_second / f64::from(limits.compute_units);
        let by_time = self.options.max_segment_ms / 1e3 * core_flops / (2 * width * len) as f64;
        // The inner loops of `cell_steps.wgsl` go round 10 times for each 8 columns.
        (MAX_ITERATIONS / (len * 5 / 4 + 8)).min(by_time as usize).max(1)
    }

    fn many_steps(&mut self, node: &Node, cell: Rnn, transposed: &Operand) -> Result<()> {
        let ([steps, sequences, _], len) =
            (node[Role::X].shape().last_axes(), transposed.shape()[0]);
        let threads = threads_up_to(len.next_power_of_two() as u32, self.limits);
        let mut kernel = self.cell_kernel(wgsl!("recurrent/cell_steps"), threads, node, cell)?;
        kernel.set("STEPS", steps).read("weight", transposed)?;
        // The time is that of all cores, even if there are sequences for only a few.
        let rounds = steps * sequences.max(self.limits.compute_units as usize);
        let flops = 2.0 * rounds as f64 * transposed.shape().elements() as f64;
        let bytes = node.inputs.iter().map(|(_, operand)| device_bytes(operand)).sum();
        let draft = kernel.finish(sequences, Cost { flops, bytes });
        self.launch(node, draft)
    }

    fn one_step(&mut self, node: &Node, cell: Rnn) -> Result<()> {
        let ([_, sequences, width], start) =
            (node[Role::X].shape().last_axes(), &node[Role::Start]);
        let len = start.shape().row_len();
        let hidden = Layout::from_axes(start.layout.axes().step_by(2), start.layout.offset);
        let factors =
            vec![(Role::X, start.with_layout(hidden)), (Role::Weight, node[Role::Weight].clone())];
        let products = self.scratch(DType::F32, [sequences, width]);
        if self.must_split(&products) {
            self.lowered.scratch.pop();
            return self.split(node, Role::X);
        }
        self.node(&helper(Op::Matmul, factors, &products, node))?;

        let Some(recording) = self.repeat_or_record("cell", node, [&products]) else {
            return Ok(());
        };
        let threads = threads_up_to(64, self.limits);
        let mut kernel = self.cell_kernel(wgsl!("recurrent/cell_step"), threads, node, cell)?;
        kernel.read("products", &products)?;
        let groups = (sequences * len).div_ceil(threads as usize);
        let draft = kernel.finish_streaming(node, groups, (16 * sequences * width) as f64);
        self.launch(node, draft)?;
        self.keep(recording);
        Ok(())
    }

    fn cell_kernel(&self, file: File, threads: u32, node: &Node, cell: Rnn) -> Result<Kernel<'_>> {
        let [sequences, _, len] = node[Role::Start].shape().last_axes();
        let mut kernel = Kernel::new(self, file, threads);
        kernel.include(wgsl!("recurrent/cell")).size("GATES", cell.gates()).size("LEN", len);
        kernel.set("SEQUENCES", sequences).write("states", &node[Role::Destination]);
        kernel.read("inputs", &node[Role::X])?.read("start", &node[Role::Start])?;
        kernel.read_or("bias", node.input(Role::HiddenBias), cell.gates() * len, ("f32", "0.0"))?;
        Ok(kernel)
    }
}
