//! Ops that work on one row at a time.

use super::expression::{Results, Scope};
use super::kernel::{Kernel, splice, threads_up_to};
use super::lowerer::{Lowerer, helper_on_x};
use super::operand::number;
use super::recipe::{File, wgsl};
use super::teams::{RowKernel, Teams, is_column};
use super::variant::may_share_pipelines;
use crate::compiler::fused::Node;
use crate::dtype::{DType, Shape};
use crate::error::Result;
use crate::graph::expr::{Real, Reduction, Step};
use crate::graph::ir::{Operand, Role};
use crate::graph::layout::Layout;
use crate::graph::prim::{Norm, NormKind, Op, Pairing};
use crate::limits::Limits;

/// The most elements of a matrix that a thread keeps in registers.
const MAX_SINKHORN_ELEMENTS: usize = 64;

/// Whether a large operand's rows are strided in memory. Elementwise kernels read those faster.
fn reads_across(operand: &Operand) -> bool {
    is_column(&operand.layout) && operand.shape().elements() >= 1 << 16
}

pub(super) fn suits_prologue(node: &Node) -> bool {
    let mut args = node.inputs.iter().filter(|(role, _)| matches!(role, Role::PrologueArg(_)));
    is_column(&node[Role::X].layout) || !args.any(|(_, arg)| reads_across(arg))
}

/// The rows of a `Map` that has totals.
pub(super) fn totaled_rows(node: &Node) -> Option<Layout> {
    let len = node.op.epilogue.total_lens().next()?;
    Some(Layout::contiguous(&[node.output().shape.elements() / len, len].into()))
}

/// Whether the totals share their rows, and a team for each row keeps the device busy.
pub(super) fn can_total(node: &Node, rows: &Layout, limits: &Limits) -> bool {
    node.op.epilogue.total_lens().all(|len| len == rows.shape.row_len())
        && Teams::in_parts(rows, limits).parts == 1
        && !node.inputs.iter().any(|(_, operand)| reads_across(operand))
}

pub(super) fn can_run_sinkhorn(matrices: &Shape) -> bool {
    matrices.last_axes::<2>().into_iter().product::<usize>() <= MAX_SINKHORN_ELEMENTS
}

/// Defines `SELF_total(row, first)`.
fn total_template(reduction: Reduction) -> File {
    match reduction {
        Reduction::Sum => wgsl!("rows/sum"),
        Reduction::Max => wgsl!("rows/max"),
    }
}

impl Lowerer<'_> {
    pub(super) fn reduce(&mut self, node: &Node, reduction: Reduction) -> Result<()> {
        let x = &node[Role::X];
        let teams = match self.is_short_reduction(x) {
            true => Teams::of_size(32, x.shape().rows(), x.shape().row_len(), usize::MAX),
            false => Teams::in_parts(&x.layout, self.limits),
        };
        if teams.parts == 1 {
            return self.reduce_parts(node, reduction, teams);
        }
        let parts = self.reduced_parts(node, reduction, teams)?;
        self.reduce(&node.with_x(parts), reduction)
    }

    /// Whether a reduction is in the size class that has one team size, and no wide loads.
    fn is_short_reduction(&self, x: &Operand) -> bool {
        may_share_pipelines(self.options) && x.shape().rows() <= 1024 && x.shape().row_len() <= 512
    }

    /// One value for each part of each row.
    fn reduced_parts(
        &mut self,
        node: &Node,
        reduction: Reduction,
        teams: Teams,
    ) -> Result<Operand> {
        let x = &node[Role::X];
        let parts = self.scratch(x.dtype.number_type(), x.shape().with_row_len(teams.parts));
        self.reduce_parts(&helper_on_x(Op::Reduce(reduction), &parts, node), reduction, teams)?;
        Ok(parts)
    }

    fn reduce_parts(&mut self, node: &Node, reduction: Reduction, teams: Teams) -> Result<()> {
        let x = &node[Role::X];
        let RowKernel { mut kernel, groups, .. } =
            self.team_kernel(wgsl!("rows/reduce"), teams, [number(x.dtype), "u32"]);
        kernel.reads_singly = self.is_short_reduction(x);
        kernel.read_x(node)?.instantiate(total_template(reduction), "x");
        kernel.emit(node, Results { count: 1, dtype: x.dtype }, teams.parts)?;
        let draft = kernel.finish_streaming(node, groups, x.shape().elements() as f64);
        self.launch(node, draft)
    }

    pub(super) fn map_rows(&mut self, node: &Node, rows: &Layout) -> Result<()> {
        let (len, scope) = (rows.shape.row_len(), Scope::epilogue(node, Results::NONE));
        let RowKernel { mut kernel, groups, .. } = self.team_kernel(
            wgsl!("rows/map"),
            Teams::rereading(rows, self.limits),
            ["f32", "u32"],
        );
        kernel.emit(node, Results::NONE, len)?;
        let mut body = String::new();
        for (s, step) in node.op.epilogue.steps.iter().enumerate() {
            let Step::Total { reduction, of, .. } = *step else { continue };
            let term = format!("term{s}");
            kernel
                .compute_rows(&term, &scope, of, len)
                .instantiate(total_template(reduction), &term);
            splice!(kernel, "var<private> total{s}: f32;");
            body += &format!("total{s} = {term}_total(row, first); ");
        }
        splice!(kernel, "fn find_totals(row: u32, first: u32) {{ {body}}}");
        let flops = (rows.shape.elements() * node.op.epilogue.steps.len()) as f64;
        let draft = kernel.finish_streaming(node, groups, flops);
        self.launch(node, draft)
    }

    pub(super) fn cumsum(&mut self, node: &Node) -> Result<()> {
        let x = &node[Role::X];
        // Each part adds up the sums of those before it, which must cost less than its own work.
        let teams = Teams::in_at_most(x.shape().row_len().isqrt(), &x.layout, self.limits);
        let sums = (teams.parts > 1).then(|| self.reduced_parts(node, Reduction::Sum, teams));
        let sums = sums.transpose()?;
        // Each doubling of a team adds a barrier to each step.
        let teams =
            Teams { size: teams.size.min(if teams.parts > 1 { 256 } else { 128 }), ..teams };
        let ty = number(x.dtype);
        let RowKernel { mut kernel, groups, .. } =
            self.team_kernel(wgsl!("rows/cumsum"), teams, [ty, "f32"]);
        kernel.read_x(node)?.read_or("part_sums", sums.as_ref(), teams.parts, (ty, "Number()"))?;
        kernel.emit(node, Results { count: 1, dtype: x.dtype }, teams.len)?;
        let draft = kernel.finish_streaming(node, groups, 8.0 * x.shape().elements() as f64);
        self.launch(node, draft)
    }

    /// A norm or a softmax. A few long rows are first measured in parts.
    pub(super) fn normalize(&mut self, node: &Node) -> Result<()> {
        let x = &node[Role::X];
        let mut teams = Teams::whole(&x.layout, self.limits);
        let leaves_cores_idle = teams.rows < 2 * self.limits.compute_units as usize;
        let can_split = !is_column(&x.layout) && has_spare_binding(node, self.limits);
        if !teams.is_one_burst() && leaves_cores_idle && can_split {
            teams = Teams::in_parts(&x.layout, self.limits);
        }
        let mut measures = None;
        if teams.parts > 1 {
            let scratch = self.scratch(DType::F32, [teams.rows, 2 * teams.parts]);
            let measuring = helper_on_x(node.op.without_epilogue(), &scratch, node);
            self.normalizing_pass(&measuring, wgsl!("rows/measure_parts"), teams, None)?;
            measures = Some(scratch);
        }
        self.normalizing_pass(node, wgsl!("rows/normalize"), teams, measures.as_ref())
    }

    fn normalizing_pass(
        &mut self,
        node: &Node,
        pass: File,
        teams: Teams,
        measures: Option<&Operand>,
    ) -> Result<()> {
        let file =
            if node.op.is(&Op::Softmax) { wgsl!("rows/softmax") } else { wgsl!("rows/norm") };
        let RowKernel { mut kernel, groups, .. } = self.team_kernel(file, teams, ["f32"; 2]);
        kernel.include(pass).include(wgsl!("rows/bursts")).size("BURST", teams.burst());
        if let Some(Op::Norm(Norm { kind, eps })) = node.op.core {
            kernel.set("EPS", eps.get()).set("CENTERS", kind == NormKind::Layer);
        }
        kernel.read_x(node)?.read_or("measures", measures, 2 * teams.parts, ("f32", "0.0"))?;
        kernel.emit(node, Results::floats(1), teams.len)?;
        let draft = kernel.finish_streaming(node, groups, 4.0 * (teams.rows * teams.len) as f64);
        self.launch(node, draft)
    }

    pub(super) fn hadamard(&mut self, node: &Node) -> Result<()> {
        let shape = node[Role::X].shape();
        // So many threads' bursts fill the least shared memory that a device has.
        let (len, threads) = (shape.row_len(), threads_up_to(128, self.limits));
        let teams = Teams::of_size((len as u32 / 16).clamp(1, threads), shape.rows(), len, len);
        let RowKernel { mut kernel, groups, .. } =
            self.kernel_of_teams(wgsl!("rows/hadamard"), teams, threads);
        kernel.include(wgsl!("rows/bursts")).size("BURST", teams.burst());
        kernel.set("SCALE", (len as f64).sqrt().recip() as f32);
        kernel.read_x(node)?.emit(node, Results::floats(1), len)?;
        let flops = shape.elements() as f64 * f64::from(len.ilog2() + 1);
        let draft = kernel.finish_streaming(node, groups, flops);
        self.launch(node, draft)
    }

    pub(super) fn rope(&mut self, node: &Node, pairing: Pairing, norm: Option<Real>) -> Result<()> {
        let x = &node[Role::X];
        let len = x.shape().row_len();
        let RowKernel { mut kernel, groups, .. } = self.row_kernel(wgsl!("rows/rope"), x, len)?;
        kernel.rotation(node, len, pairing, norm)?;
        kernel.emit(node, Results::floats(1), len)?;
        let draft = kernel.finish_streaming(node, groups, 4.0 * x.shape().elements() as f64);
        self.launch(node, draft)
    }

    pub(super) fn sinkhorn(&mut self, node: &Node, divisions: usize, eps: Real) -> Result<()> {
        let shape = node[Role::X].shape();
        let [height, width] = shape.last_axes();
        let (matrices, threads) = (shape.rows() / height, threads_up_to(32, self.limits));
        let mut kernel = Kernel::new(self, wgsl!("rows/sinkhorn"), threads);
        kernel.size("HEIGHT", height).size("WIDTH", width).set("MATRICES", matrices);
        kernel.set("DIVISIONS", divisions).set("EPS", eps.get());
        kernel.read_x(node)?.emit(node, Results::floats(1), width)?;
        let flops = (4 * divisions * shape.elements()) as f64;
        let draft = kernel.finish_streaming(node, matrices.div_ceil(threads as usize), flops);
        self.launch(node, draft)
    }
}

fn has_spare_binding(node: &Node, limits: &Limits) -> bool {
    node.inputs.len() < limits.max_bindings as usize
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
