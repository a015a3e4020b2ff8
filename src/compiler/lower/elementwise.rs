//! Elementwise work, copies and concatenation.

use super::expression::{Results, numbered};
use super::kernel::{Kernel, threads_up_to};
use super::lowerer::{Lowerer, helper};
use super::recipe::wgsl;
use super::rows;
use crate::compiler::fused::Node;
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::expr::{Expr, Step};
use crate::graph::ir::{Operand, Role, ValueType};

/// Whether the parts can be copied straight to where the node's result goes.
pub(super) fn can_concat(node: &Node) -> bool {
    let shape = &node.output().shape;
    node.op.epilogue == Expr::result()
        && !node.has(Role::Rows)
        && node.output().dtype == node[Role::Part(0)].dtype
        && node.input(Role::Destination).is_none_or(|view| view.layout.reshape(shape).is_some())
}

/// If a large argument is transposed: how far apart in the result its neighbours in memory are.
fn transposed_row_len(node: &Node) -> Option<usize> {
    let ValueType { dtype, shape } = node.output();
    let mut args = node.inputs.iter().filter(|(role, _)| matches!(role, Role::Arg(_)));
    let len = args.find_map(|(_, arg)| {
        let runs = arg.layout.runs();
        let dense = runs.iter().position(|run| run.stride == 1 && run.extent >= 8)?;
        let is_scattered = runs.last()?.stride >= 8;
        is_scattered.then(|| runs[dense + 1..].iter().map(|run| run.extent).product())
    });
    len.filter(|&len| len >= 32 && shape.elements() >= 1 << 14 && !dtype.is_quantized())
}

/// Whether each element takes several lookups, and is a whole word to store.
fn is_scattered(node: &Node) -> bool {
    let lookups = node.op.epilogue.steps.iter().filter(|step| matches!(step, Step::Lookup { .. }));
    lookups.count() >= 2 && matches!(node.output().dtype, DType::F32 | DType::I32)
}

impl Lowerer<'_> {
    pub(super) fn map(&mut self, node: &Node) -> Result<()> {
        if let Some(rows) = rows::totaled_rows(node) {
            return self.map_rows(node, &rows);
        }
        let ValueType { dtype, shape } = node.output();
        let count = shape.elements();
        let threads = threads_up_to(256, self.limits);
        if node.has(Role::EarlierDestination(0)) || is_scattered(node) {
            return self.map_singly(node, threads);
        }
        if let Some(len) = transposed_row_len(node).filter(|_| threads >= 128) {
            return self.map_in_tiles(node, len, threads);
        }
        let (file, per_thread) = match dtype.is_quantized() {
            true => (wgsl!("elementwise/quantize"), dtype.block_len()),
            false => (wgsl!("elementwise/map"), 4),
        };
        let mut kernel = Kernel::new(self, file, threads);
        kernel.emit(node, Results::NONE, count)?;
        if dtype.is_quantized() {
            let is_affine = matches!(dtype, DType::Q4_1 | DType::Q5_1);
            let scale_bytes = if is_affine { 4 } else { 2 };
            kernel.size("BITS", (dtype.block_bytes() - scale_bytes) / 4);
            kernel.set("IS_AFFINE", is_affine).set("IS_NONLINEAR", *dtype == DType::IQ4_NL);
            kernel.set("BLOCKS", count / per_thread);
            kernel.set("ROW_BLOCKS", node[Role::Destination].shape().row_len() / per_thread);
        }
        let groups = count.div_ceil(per_thread * threads as usize);
        let flops = count as f64 * node.op.epilogue.steps.len() as f64;
        let draft = kernel.finish_streaming(node, groups, flops);
        self.launch(node, draft)
    }

    fn map_singly(&mut self, node: &Node, threads: u32) -> Result<()> {
        const EACH: usize = 4;
        let count = node.output().shape.elements();
        let mut kernel = Kernel::new(self, wgsl!("elementwise/map_singly"), threads);
        for (number, state) in numbered(node, Role::EarlierDestination).into_iter().enumerate() {
            kernel.write(&format!("earlier{number}"), state);
        }
        kernel.size("EACH", EACH).set("COUNT", count).emit(node, Results::NONE, count)?;
        let flops = (count * node.op.epilogue.steps.len()) as f64;
        let draft = kernel.finish_streaming(node, count.div_ceil(EACH * threads as usize), flops);
        self.launch(node, draft)
    }

    fn map_in_tiles(&mut self, node: &Node, len: usize, threads: u32) -> Result<()> {
        let count = node.output().shape.elements();
        let quads_each = (len / (threads as usize / 8)).clamp(1, 2);
        let mut kernel = Kernel::new(self, wgsl!("elementwise/map_in_tiles"), threads);
        kernel.size("QUADS_EACH", quads_each).set("ROWS", count / len);
        kernel.emit(node, Results::NONE, len)?;
        let groups = (count / len).div_ceil(32) * len.div_ceil(threads as usize / 8 * quads_each);
        let draft =
            kernel.finish_streaming(node, groups, (count * node.op.epilogue.steps.len()) as f64);
        self.launch(node, draft)
    }

    pub(super) fn philox(&mut self, node: &Node, word: u8) -> Result<()> {
        let (count, threads) = (node.output().shape.elements(), threads_up_to(256, self.limits));
        let mut kernel = Kernel::new(self, wgsl!("elementwise/philox"), threads);
        kernel.set("COUNT", count).set("WORD", u32::from(word)).read("x", &node[Role::X])?;
        kernel.emit(node, Results::floats(1), count)?;
        let groups = count.div_ceil(threads as usize);
        let draft = kernel.finish_streaming(node, groups, 300.0 * count as f64);
        self.launch(node, draft)
    }

    /// Computes `expr` of `args` into `destination`.
    pub(super) fn compute(
        &mut self,
        expr: Expr,
        args: &[&Operand],
        destination: &Operand,
        origin: &Node,
    ) -> Result<()> {
        let inputs = (0..).map(Role::Arg).zip(args.iter().map(|&arg| arg.clone())).collect();
        self.node(&helper(expr, inputs, destination, origin))
    }

    pub(super) fn join_words(&mut self, node: &Node) -> Result<()> {
        let mut words = (0..).map(Role::Part).zip(node[Role::Destination].words());
        words.try_for_each(|(part, word)| self.compute(Expr::copy(), &[&node[part]], &word, node))
    }

    pub(super) fn concat(&mut self, node: &Node, axis: usize) -> Result<()> {
        let whole = &node[Role::Destination];
        let layout = whole.layout.reshape(&node.output().shape);
        let layout = layout.unwrap_or_else(|| unreachable!("can_concat has tried it"));
        let mut start = 0;
        for (_, part) in node.inputs.iter().filter(|(role, _)| matches!(role, Role::Part(_))) {
            let end = start + part.shape()[axis];
            let window = whole.with_layout(layout.slice(axis, start..end, 1));
            self.compute(Expr::copy(), &[part], &window, node)?;
            start = end;
        }
        Ok(())
    }
}
