//! Ops that work on one row at a time.

use super::Lowerer;
use super::epilogue::Results;
use super::kernel::{Combine, File, Kernel, subgroup_size, threads_up_to, wgsl};
use crate::error::Result;
use crate::graph::expr::Real;
use crate::graph::ir::{Node, NormKind, Op, Operand, Pairing, Reduction, Role};

/// A kernel of the `rows` family, with `x` bound.
pub(super) struct RowKernel<'a> {
    pub kernel: Kernel<'a>,
    /// The threads that share a row.
    pub team: u32,
    pub groups: usize,
}

impl<'a> Lowerer<'a> {
    /// `key_type` is the type that `team_max` compares.
    pub(super) fn row_kernel(
        &'a self,
        file: File,
        x: &Operand,
        len: usize,
        key_type: &str,
    ) -> Result<RowKernel<'a>> {
        let limits = self.limits;
        let rows = x.shape().elements() / len;
        let has_many_rows = rows >= 8 * limits.compute_units as usize;
        // Without subgroups a team's sum is a serial loop, so teams stay small.
        let widest = threads_up_to(if limits.subgroup_size.is_some() { 1024 } else { 64 }, limits);
        let quads_each =
            if has_many_rows && len > 16 * subgroup_size(limits) as usize { 4 } else { 1 };
        let is_column = x.layout.runs().last().is_some_and(|run| run.stride > 1);
        let team = match is_column && (has_many_rows || len <= 32) {
            // Neighbouring rows are the neighbours in memory then.
            true => 1,
            false => len.div_ceil(4 * quads_each).next_power_of_two().min(widest as usize) as u32,
        };
        let threads = threads_up_to(team.max(128), limits);

        let mut kernel = Kernel::new(self, file, threads);
        kernel.include(wgsl!("rows/rows")).size("TEAM", team).set("ROWS", rows).set("LEN", len);
        kernel.team("team_sum", team, Combine::Sum, "f32").team(
            "team_max",
            team,
            Combine::Max,
            key_type,
        );
        kernel.read_rows("x", x, len)?;
        Ok(RowKernel { kernel, team, groups: rows.div_ceil((threads / team) as usize) })
    }
}

impl Lowerer<'_> {
    pub(super) fn row_op(&mut self, node: &Node) -> Result<()> {
        let (file, key_type) = match node.op {
            Op::Reduce(Reduction::Sum) => (wgsl!("rows/sum"), "f32"),
            Op::Reduce(Reduction::Max) => (wgsl!("rows/max"), "u32"),
            Op::Norm { .. } => (wgsl!("rows/norm"), "f32"),
            Op::Rope { .. } => (wgsl!("rows/rope"), "f32"),
            _ => (wgsl!("rows/softmax"), "f32"),
        };
        let x = &node[Role::X];
        let len = x.shape().row_len();
        let RowKernel { mut kernel, groups, .. } = self.row_kernel(file, x, len, key_type)?;
        match node.op {
            Op::Norm { kind, eps } => {
                kernel.set("EPS", eps.get()).set("CENTERS", kind == NormKind::Layer);
            }
            Op::Rope { pairing, norm } => kernel.rotation(node, len, pairing, norm)?,
            _ => {}
        }
        kernel.emit(node, Results::floats(1), node.output().shape.row_len())?;
        let draft = kernel.finish_streaming(node, groups, 4.0 * x.shape().elements() as f64);
        self.launch(node, draft)
    }
}

impl Kernel<'_> {
    /// Includes `rotation.wgsl` with its operands, for heads of `len` elements.
    pub fn rotation(
        &mut self,
        node: &Node,
        len: usize,
        pairing: Pairing,
        norm: Option<Real>,
    ) -> Result<()> {
        let pairs = node[Role::Cosines].shape().row_len();
        self.include(wgsl!("rows/rotation"));
        self.set("PAIRS", pairs).set("ADJACENT", pairing == Pairing::Adjacent);
        self.set("HEAD_NORM", norm.is_some()).set("HEAD_EPS", norm.map_or(0.0, Real::get));
        self.read_rows("cosines", &node[Role::Cosines], pairs)?;
        self.read_rows("sines", &node[Role::Sines], pairs)?;
        self.read_or("head_gain", node.input(Role::HeadGain), len, ("f32", "1.0"))?;
        Ok(())
    }
}
