//! The CPU executor: the reference for every primitive, and the device of last resort.
//!
//! It runs the built graph node by node. Under `Precision::Exact` every factor is an `f32` and
//! sums are taken in `f64`, which makes it the oracle that other devices are compared with.
//! Otherwise products and exponentials use the kernels in `fast`; all else is the same code.

mod attention;
mod attention_gradient;
mod call;
mod conv;
mod custom;
mod elementwise;
mod fast;
mod index;
mod join;
mod matmul;
mod memory;
mod parallel;
mod random;
mod recurrent;
mod rnn;
mod rows;
mod solve;
mod view;

use std::mem;

use smallvec::SmallVec;

use crate::error::Result;
use crate::graph::ir::{Ir, NodeId, Role};
use crate::graph::prim::Op;
use crate::options::Precision;
use call::Call;
pub(crate) use memory::Scratch;
use memory::{Memory, Reserve, Sources};
pub(crate) use parallel::{wake_threads, with_threads_awake};

/// Below this many elements in every operand, a run does not wake the thread pool in advance.
const MIN_ELEMENTS_TO_WAKE: usize = 1 << 17;

/// A graph with the memory to run it.
pub(crate) struct CpuProgram {
    ir: Ir,
    precision: Precision,
    memory: Memory,
    wakes_threads: bool,
}

impl CpuProgram {
    /// Allocates what `ir` needs beside its inputs, weights and state.
    pub fn new(
        ir: Ir,
        precision: Precision,
        scratch: &mut Scratch,
        reserve: Reserve<'_>,
    ) -> Result<Self> {
        custom::check_all_have_cpu_versions(&ir)?;
        let wakes_threads = (ir.nodes().flat_map(|(_, node)| &node.inputs))
            .any(|(_, operand)| operand.shape().elements() >= MIN_ELEMENTS_TO_WAKE);
        Ok(Self { memory: Memory::new(&ir, scratch, reserve)?, ir, precision, wakes_threads })
    }

    /// Each list holds GGUF's bytes, at any alignment, in the order of the graph's nodes.
    pub fn run(
        &mut self,
        inputs: &[&[u8]],
        weights: &[&[u8]],
        state: &mut [&mut [u8]],
        scratch: &mut Scratch,
    ) -> Result<()> {
        self.memory.borrow(scratch)?;
        let (wakes_threads, count) = (self.wakes_threads, self.ir.id_bound());
        let mut run_all =
            || (0..count).try_for_each(|id| self.run_node(id, inputs, weights, state));
        let outcome = if wakes_threads { with_threads_awake(run_all) } else { run_all() };
        self.memory.give_back(scratch);
        outcome
    }

    /// The bytes of one of the graph's outputs, after a run.
    pub fn output(&self, index: usize) -> &[u8] {
        self.memory.bytes(self.ir.outputs[index].1, &self.ir, &Sources::default())
    }

    fn run_node(
        &mut self,
        id: NodeId,
        inputs: &[&[u8]],
        weights: &[&[u8]],
        state: &mut [&mut [u8]],
    ) -> Result<()> {
        let ir = &self.ir;
        let Some(node) = ir.get(id).filter(|node| memory::is_computed(node)) else { return Ok(()) };
        let mut buffers = self.memory.lend(id);
        let mut outputs: SmallVec<[&mut [u8]; 2]> = (buffers.iter_mut().zip(&node.outputs))
            .map(|(words, of)| &mut bytemuck::cast_slice_mut(words)[..memory::size(of)])
            .collect();
        let sources = Sources { inputs, weights, state };
        let call = Call { node, ir, memory: &self.memory, sources: &sources };
        let outcome = compute(&call, self.precision, &mut outputs);

        if let (Ok(()), Some(destination)) = (&outcome, node.input(Role::Destination)) {
            // Set aside, so that the ids may come from another state tensor.
            let index = self.memory.state_index(id);
            let target = mem::take(&mut state[index]);
            let sources = Sources { inputs, weights, state };
            let call = Call { node, ir, memory: &self.memory, sources: &sources };
            index::write(outputs[0], call.optional(Role::Rows), destination, target);
            state[index] = target;
        }
        drop(outputs);
        self.memory.take_back(id, buffers);
        outcome
    }
}

fn compute(call: &Call<'_>, precision: Precision, outputs: &mut [&mut [u8]]) -> Result<()> {
    use bytemuck::cast_slice_mut as typed;

    let (out, second) = match outputs {
        [out] => (&mut **out, None),
        [out, second, ..] => (&mut **out, Some(&mut **second)),
        [] => return Ok(()),
    };
    if call.node.is_void() {
        out.fill(0);
        return Ok(());
    }
    let x = || call.view(Role::X);
    match &call.node.op {
        Op::Argsort(sort) => rows::argsort(&x(), sort.descending, typed(out)),
        Op::Attention(op) => attention::Attention::new(call, precision, op.scoring)
            .run(typed(out), second.map(typed)),
        Op::AttentionGradient(op) => {
            attention_gradient::gradient(call, op.scoring, op.of, typed(out))
        }
        // The CPU keeps blocks as GGUF does.
        Op::Blocks(_) => {
            x().read_bytes(0, out);
            Ok(())
        }
        Op::Concat(concat) => join::concat(call, concat.axis, out),
        Op::Conv(conv) => conv::conv(call, &conv.0, precision, typed(out)),
        Op::Cumsum => rows::cumsum(&x(), typed(out)),
        Op::Custom(custom) => custom::custom(call, custom, out),
        Op::Gather => index::gather(&x(), &call.view(Role::Ids), typed(out)),
        Op::Hadamard => rows::hadamard(&x(), typed(out)),
        Op::JoinWords => {
            join::join_words(&call.view(Role::Part(0)), &call.view(Role::Part(1)), typed(out))
        }
        // Of the leaves, only `Iota` is computed.
        Op::Leaf(_) => {
            typed(out).iter_mut().zip(0..i32::MAX).for_each(|(value, index)| *value = index);
            Ok(())
        }
        Op::Map(map) => elementwise::map(call, &map.0, precision, out),
        Op::Matmul => matmul::matmul(call, precision, typed(out)),
        Op::Norm(norm) => rows::norm(&x(), norm.kind, norm.eps.get(), typed(out)),
        Op::Philox(philox) => random::philox(&x(), philox.word, typed(out)),
        Op::Recurrence(op) => recurrent::Recurrence::new(call, precision, op.reads_first)
            .run(typed(out), second.map_or(&mut [], typed)),
        Op::Reduce(reduction) => rows::reduce(call, *reduction, typed(out)),
        Op::Rnn(cell) => rnn::rnn(call, *cell, precision, typed(out)),
        Op::Rope(pairing) => rows::rope(call, *pairing, typed(out)),
        Op::SegmentSum => index::segment_sum(call, typed(out)),
        Op::Softmax => rows::softmax(&x(), precision, typed(out)),
        Op::SolveTri => solve::solve_tri(&call.view(Role::Weight), &x(), typed(out)),
        Op::TopK(top) => rows::top_k(&x(), top.k, typed(out), second.map_or(&mut [], typed)),
    }
}
