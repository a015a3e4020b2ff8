//! Ops that work on one row at a time.

use super::Lowerer;
use super::elementwise::helper;
use super::epilogue::Results;
use super::kernel::{Combine, File, Kernel, splice, subgroup_size, threads_up_to, wgsl};
use super::operand::{number, number_type};
use crate::error::Result;
use crate::graph::expr::Real;
use crate::graph::ir::{Node, NormKind, Op, Operand, Pairing, Reduction, Role};
use crate::limits::Limits;

/// A kernel of the `rows` family, with `x` bound.
pub(super) struct RowKernel<'a> {
    pub kernel: Kernel<'a>,
    /// The threads that share a row.
    pub team: u32,
    pub groups: usize,
}

/// Whether neighbouring rows, rather than a row's elements, are the neighbours in memory.
fn is_column(x: &Operand) -> bool {
    x.layout.runs().last().is_some_and(|run| run.stride > 1)
}

/// How the rows of an operand are shared out.
#[derive(Clone, Copy)]
struct Teams {
    size: u32,
    /// Each row is cut into this many parts, with a team for each.
    parts: usize,
    part_len: usize,
}

impl Teams {
    /// `most_parts` is an upper bound, since a part is a whole number of the team's steps.
    fn new(x: &Operand, len: usize, most_parts: usize, limits: &Limits) -> Self {
        let (tasks, part_len) = (x.shape().elements() / len * most_parts, len.div_ceil(most_parts));
        let has_many_tasks = tasks >= 8 * limits.compute_units as usize;
        // Without subgroups a team's sum is a serial loop, so teams stay small.
        let widest = threads_up_to(if limits.subgroup_size.is_some() { 1024 } else { 64 }, limits);
        let is_long = part_len > 16 * subgroup_size(limits) as usize;
        let quads_each = if has_many_tasks && is_long { 4 } else { 1 };
        let size = match is_column(x) && (has_many_tasks || part_len <= 32) {
            true => 1,
            false => part_len.div_ceil(4 * quads_each).next_power_of_two().min(widest as usize),
        };
        let part_len = part_len.next_multiple_of(4 * size);
        Self { size: size as u32, parts: len.div_ceil(part_len), part_len }
    }

    /// With as many parts as it takes to keep the device busy.
    fn in_parts(x: &Operand, limits: &Limits) -> Self {
        let (rows, len) = (x.shape().rows(), x.shape().row_len());
        let (tasks_each_core, shortest) =
            if is_column(x) && rows >= 32 { (1024, 64) } else { (8, 8192) };
        let wanted = tasks_each_core * limits.compute_units as usize / rows;
        let is_large = rows * len >= 1 << 16;
        Self::new(x, len, if is_large { wanted.min(len / shortest).max(1) } else { 1 }, limits)
    }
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
        self.team_kernel(file, x, len, Teams::new(x, len, 1, self.limits), key_type)
    }

    fn team_kernel(
        &'a self,
        file: File,
        x: &Operand,
        len: usize,
        Teams { size: team, parts, part_len }: Teams,
        key_type: &str,
    ) -> Result<RowKernel<'a>> {
        let rows = x.shape().elements() / len;
        // A GPU starts only so many workgroups in a second.
        let is_huge = rows * parts * team as usize >= 1 << 22;
        let threads = threads_up_to(team.max(if is_huge { 256 } else { 128 }), self.limits);
        let mut kernel = Kernel::new(self, file, threads);
        kernel.include(wgsl!("rows/rows")).size("TEAM", team).set("ROWS", rows).set("LEN", len);
        kernel.set("PARTS", parts).set("PART_LEN", part_len);
        kernel.team("team_sum", team, Combine::Sum, number(x.dtype));
        kernel.team("team_max", team, Combine::Max, key_type).read_rows("x", x, len)?;
        Ok(RowKernel { kernel, team, groups: (rows * parts).div_ceil((threads / team) as usize) })
    }
}

impl Lowerer<'_> {
    pub(super) fn reduce(&mut self, node: &Node, reduction: Reduction) -> Result<()> {
        let teams = Teams::in_parts(&node[Role::X], self.limits);
        if teams.parts == 1 {
            return self.reduce_parts(node, reduction, teams);
        }
        let mut rest = node.clone();
        rest.set_input(Role::X, self.reduced_parts(node, reduction, teams)?);
        self.reduce(&rest, reduction)
    }

    /// One value for each part of each row.
    fn reduced_parts(
        &mut self,
        node: &Node,
        reduction: Reduction,
        teams: Teams,
    ) -> Result<Operand> {
        let x = &node[Role::X];
        let parts = self.scratch(number_type(x.dtype), x.shape().with_row_len(teams.parts));
        let inputs = vec![(Role::X, x.clone())];
        self.reduce_parts(&helper(Op::Reduce(reduction), inputs, &parts, node), reduction, teams)?;
        Ok(parts)
    }

    fn reduce_parts(&mut self, node: &Node, reduction: Reduction, teams: Teams) -> Result<()> {
        let file = match reduction {
            Reduction::Sum => wgsl!("rows/sum"),
            Reduction::Max => wgsl!("rows/max"),
        };
        let x = &node[Role::X];
        let RowKernel { mut kernel, groups, .. } =
            self.team_kernel(file, x, x.shape().row_len(), teams, "u32")?;
        kernel.emit(node, Results { count: 1, dtype: x.dtype }, teams.parts)?;
        let draft = kernel.finish_streaming(node, groups, x.shape().elements() as f64);
        self.launch(node, draft)
    }

    pub(super) fn cumsum(&mut self, node: &Node) -> Result<()> {
        let x = &node[Role::X];
        let (len, teams) = (x.shape().row_len(), Teams::in_parts(x, self.limits));
        let mut totals = None;
        if teams.parts > 1 {
            let sums = self.reduced_parts(node, Reduction::Sum, teams)?;
            let running = totals.insert(self.scratch(sums.dtype, sums.shape()));
            self.cumsum(&helper(Op::Cumsum, vec![(Role::X, sums)], running, node))?;
        }
        // Each doubling of a team adds a barrier to each step.
        let teams = Teams { size: teams.size.min(128), ..teams };
        let RowKernel { mut kernel, groups, .. } =
            self.team_kernel(wgsl!("rows/cumsum"), x, len, teams, "f32")?;
        splice!(kernel, "alias Number = {};", number(x.dtype));
        kernel.read_or("totals", totals.as_ref(), teams.parts, (number(x.dtype), "Number()"))?;
        kernel.emit(node, Results { count: 1, dtype: x.dtype }, len)?;
        let draft = kernel.finish_streaming(node, groups, 8.0 * x.shape().elements() as f64);
        self.launch(node, draft)
    }

    pub(super) fn row_op(&mut self, node: &Node) -> Result<()> {
        let file = match node.op {
            Op::Norm { .. } => wgsl!("rows/norm"),
            Op::Rope { .. } => wgsl!("rows/rope"),
            _ => wgsl!("rows/softmax"),
        };
        let x = &node[Role::X];
        let len = x.shape().row_len();
        let RowKernel { mut kernel, team, groups } = self.row_kernel(file, x, len, "f32")?;
        if !matches!(node.op, Op::Rope { .. }) {
            kernel
                .include(wgsl!("rows/bursts"))
                .size("BURST", len.div_ceil(4 * team as usize).min(8));
        }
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
