//! The dispatch after the tiles of a product that is split along k. It adds up the parts, and also
//! does the work of a dispatch that would follow: rope, or staging for the next product.

use std::ops::Range;

use crate::compiler::fused::{HeadRope, Node};
use crate::compiler::lower::expression::Results;
use crate::compiler::lower::kernel::{Kernel, splice, threads_up_to};
use crate::compiler::lower::launch::{Cost, Tunable};
use crate::compiler::lower::lowerer::Lowerer;
use crate::compiler::lower::recipe::wgsl;
use crate::compiler::lower::reuse::{Activations, Order};
use crate::compiler::lower::teams::{RowKernel, Teams};
use crate::error::Result;
use crate::graph::ir::Operand;
use crate::graph::layout::Layout;

/// What the tiles leave unfinished.
pub(in crate::compiler::lower) struct Parts {
    /// For each matrix, `(splits, tokens × rows)`.
    pub sums: Vec<Operand>,
    /// The last of each token's results.
    pub rows: Range<usize>,
    pub tunable: Tunable,
}

impl Parts {
    /// The results in each split.
    fn count(&self) -> usize {
        self.sums[0].shape()[1]
    }

    fn cost(&self) -> Cost {
        let terms = (self.sums.len() * self.sums[0].shape().elements()) as f64;
        Cost { flops: terms, bytes: 4.0 * (terms + self.count() as f64) }
    }

    /// Defines `name` and `name_4`, the sums for one matrix.
    fn read(&self, kernel: &mut Kernel<'_>, name: &str, matrix: usize) -> Result<()> {
        let Some(sums) = self.sums.get(matrix) else {
            splice!(kernel, "fn {name}_4(index: u32) -> vec4<f32> {{ return vec4(0.0); }}");
            return Ok(());
        };
        kernel.read_rows(&format!("{name}_parts"), sums, self.count())?;
        kernel.set(format!("{name}_SPLITS"), sums.shape()[0]);
        kernel.instantiate(wgsl!("matmul/summed"), name);
        kernel.tunable(Tunable { is_follow_up: true, ..self.tunable.clone() });
        Ok(())
    }

    fn read_both(&self, kernel: &mut Kernel<'_>) -> Result<()> {
        self.read(kernel, "first", 0)?;
        self.read(kernel, "second", 1)
    }
}

impl Lowerer<'_> {
    pub(super) fn finish_parts(&mut self, node: &Node, parts: &Parts) -> Result<()> {
        if let Some((activations, order)) = self.staged_from(node, parts) {
            return self.sum_and_stage(node, parts, activations, order);
        }
        let Some(recording) = self.repeat_or_record("sums", node, &parts.sums) else {
            return Ok(());
        };
        match node.op.rope() {
            Some(rope) => self.sum_and_rotate(node, parts, rope),
            None => self.sum_splits(node, parts),
        }?;
        self.keep(recording);
        Ok(())
    }

    pub(in crate::compiler::lower) fn sum_splits(
        &mut self,
        node: &Node,
        parts: &Parts,
    ) -> Result<()> {
        let (rows, threads) = (&parts.rows, threads_up_to(256, self.limits));
        let mut kernel = Kernel::new(self, wgsl!("matmul/sum_splits"), threads);
        parts.read_both(&mut kernel)?;
        kernel.set("PART_LEN", rows.len()).set("SKIPPED", rows.start);
        kernel.emit(node, Results::floats(2), parts.count() / rows.len() * rows.end)?;
        let draft = kernel.finish(parts.count().div_ceil(4 * threads as usize), parts.cost());
        self.launch(node, draft)
    }

    fn sum_and_rotate(&mut self, node: &Node, parts: &Parts, rope: HeadRope) -> Result<()> {
        let HeadRope { head_len, pairing, norm } = rope;
        let heads = Layout::contiguous(&[parts.count() / head_len, head_len].into());
        let RowKernel { mut kernel, groups, .. } =
            self.team_kernel(wgsl!("rows/rope"), Teams::whole(&heads, self.limits), ["f32"; 2]);
        parts.read(&mut kernel, "x", 0)?;
        kernel.define_quads("x", "f32", head_len).rotation(node, head_len, pairing, norm)?;
        kernel.emit(node, Results::floats(1), head_len)?;
        let draft = kernel.finish(groups, parts.cost());
        self.launch(node, draft)
    }

    /// What the next node will stage, if that is just the rows that `parts` add up to.
    fn staged_from(&self, node: &Node, parts: &Parts) -> Option<(Activations, Order)> {
        let (activations, order) = self.staged_next(node)?;
        // The gain and the two staged values need bindings, and the first matrix frees one.
        let can_stage = node.inputs.len() + 2 <= self.limits.max_bindings as usize
            && node.op.tail.is_none()
            && activations.x.shape().elements() == parts.count()
            && parts.rows == (0..activations.depth)
            && activations.depth.is_multiple_of(4)
            && activations.gain.as_ref().is_none_or(|gain| self.is_weight(gain));
        can_stage.then_some((activations, order))
    }

    fn sum_and_stage(
        &mut self,
        node: &Node,
        parts: &Parts,
        activations: Activations,
        order: Order,
    ) -> Result<()> {
        let staged = self.room_for_halves(&activations);
        // With the norm of the next product, so that the form says all that the kernel depends on.
        let mut both = node.clone();
        both.op.norm = activations.norm;
        let extra = parts.sums.iter().chain([&staged.0, &staged.1]).chain(&activations.gain);
        if let Some(recording) = self.repeat_or_record(order.name(), &both, extra) {
            let (mut kernel, groups) = self.staging_kernel(&activations, order, &staged)?;
            parts.read_both(kernel.include(wgsl!("matmul/finished_rows")))?;
            kernel.emit(node, Results::floats(2), activations.depth)?;
            let draft = kernel.finish(groups, parts.cost());
            self.launch(node, draft)?;
            self.keep(recording);
        }
        self.preparations.halves.insert((activations, order), staged);
        Ok(())
    }
}
