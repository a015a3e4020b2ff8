//! How the kernels of the `rows` family share out rows among teams of threads.

use super::kernel::{Combine, Kernel, splice, subgroup_size, threads_up_to};
use super::lowerer::Lowerer;
use super::recipe::{File, wgsl};
use crate::error::Result;
use crate::graph::ir::Operand;
use crate::graph::layout::Layout;
use crate::limits::Limits;

/// The most quads that a thread keeps in registers.
pub(super) const MAX_BURST: usize = 8;

pub(super) struct RowKernel<'a> {
    pub kernel: Kernel<'a>,
    /// The threads that share a row.
    pub team: u32,
    pub groups: usize,
}

/// Whether neighbouring rows, rather than a row's elements, are the neighbours in memory.
pub(super) fn is_column(rows: &Layout) -> bool {
    rows.runs().last().is_some_and(|run| run.stride > 1)
}

/// Without subgroups a team's sum is a serial loop, so teams stay small.
fn widest(limits: &Limits) -> usize {
    threads_up_to(if limits.subgroup_size.is_some() { 1024 } else { 64 }, limits) as usize
}

#[derive(Clone, Copy)]
pub(super) struct Teams {
    pub size: u32,
    pub rows: usize,
    pub len: usize,
    /// Each row is cut into this many parts, with a team for each.
    pub parts: usize,
    pub part_len: usize,
}

impl Teams {
    /// Parts of about `part_len`, which becomes a whole number of the team's steps.
    pub fn of_size(size: u32, rows: usize, len: usize, part_len: usize) -> Self {
        let part_len = part_len.min(len).next_multiple_of(4 * size as usize);
        Self { size, rows, len, parts: len.div_ceil(part_len), part_len }
    }

    fn new(x: &Layout, len: usize, most_parts: usize, limits: &Limits) -> Self {
        let (rows, part_len) = (x.shape.elements() / len, len.div_ceil(most_parts));
        let has_many_tasks = rows * most_parts >= 8 * limits.compute_units as usize;
        let is_long = part_len > 16 * subgroup_size(limits) as usize;
        let quads_each = if (has_many_tasks || most_parts > 1) && is_long { 4 } else { 1 };
        let size = match is_column(x) && (has_many_tasks || part_len <= 32) {
            true => 1,
            false => part_len.div_ceil(4 * quads_each).next_power_of_two().min(widest(limits)),
        };
        Self::of_size(size as u32, rows, len, part_len)
    }

    /// One team for each run of `len` elements.
    pub fn for_rows(x: &Layout, len: usize, limits: &Limits) -> Self {
        Self::new(x, len, 1, limits)
    }

    /// One team for each row.
    pub fn whole(x: &Layout, limits: &Limits) -> Self {
        Self::new(x, x.shape.row_len(), 1, limits)
    }

    /// The same for several passes. Wider teams leave fewer rows in flight, which then stay in the
    /// core's cache.
    pub fn rereading(x: &Layout, limits: &Limits) -> Self {
        let Self { size, rows, len, .. } = Self::whole(x, limits);
        let wide = len.div_ceil(8).next_power_of_two().min(widest(limits));
        Self::of_size(size.max(wide as u32), rows, len, len)
    }

    /// With as many parts as it takes to keep the device busy.
    pub fn in_parts(x: &Layout, limits: &Limits) -> Self {
        Self::in_at_most(usize::MAX, x, limits)
    }

    pub fn in_at_most(most_parts: usize, x: &Layout, limits: &Limits) -> Self {
        let (rows, len) = (x.shape.rows(), x.shape.row_len());
        // A shorter row is done sooner by one team than by two dispatches.
        let (tasks_each_core, shortest_row, shortest_part) =
            if is_column(x) && rows >= 32 { (1024, 128, 64) } else { (8, 16_384, 2048) };
        let wanted = tasks_each_core * limits.compute_units as usize / rows;
        let is_large = rows * len >= 1 << 16 && len >= shortest_row;
        let parts = if is_large { wanted.min(len / shortest_part).clamp(1, most_parts) } else { 1 };
        Self::new(x, len, parts, limits)
    }

    /// The quads that each thread loads at a time.
    pub fn burst(self) -> usize {
        (self.part_len / (4 * self.size as usize)).min(MAX_BURST)
    }

    /// Whether a part stays in the team's registers.
    pub fn is_one_burst(self) -> bool {
        self.part_len <= 4 * self.size as usize * MAX_BURST
    }
}

impl<'a> Lowerer<'a> {
    /// A kernel on whole rows of `len` floats, with `x` bound.
    pub(super) fn row_kernel(
        &'a self,
        file: File,
        x: &Operand,
        len: usize,
    ) -> Result<RowKernel<'a>> {
        let teams = Teams::for_rows(&x.layout, len, self.limits);
        let mut row_kernel = self.team_kernel(file, teams, ["f32"; 2]);
        row_kernel.kernel.read_rows("x", x, len)?;
        Ok(row_kernel)
    }

    /// `team_sum` adds values of the type `number`, and `team_max` compares those of `key`.
    pub(super) fn team_kernel(
        &'a self,
        file: File,
        teams: Teams,
        [number, key]: [&str; 2],
    ) -> RowKernel<'a> {
        // A GPU starts only so many workgroups in a second.
        let is_huge = teams.rows * teams.parts * teams.size as usize >= 1 << 22;
        let threads = threads_up_to(teams.size.max(if is_huge { 256 } else { 128 }), self.limits);
        let mut row_kernel = self.kernel_of_teams(file, teams, threads);
        let kernel = &mut row_kernel.kernel;
        kernel.include(wgsl!("common/long_sum")).include(wgsl!("rows/row_sum"));
        splice!(kernel, "alias Number = {number};");
        kernel.team("team_sum", teams.size, Combine::Sum, number);
        kernel.team("team_max", teams.size, Combine::Max, key);
        row_kernel
    }

    /// The same without those functions, in workgroups of `threads`.
    pub(super) fn kernel_of_teams(
        &'a self,
        file: File,
        teams: Teams,
        threads: u32,
    ) -> RowKernel<'a> {
        let Teams { size: team, rows, len, parts, part_len } = teams;
        let mut kernel = Kernel::new(self, file, threads);
        kernel.include(wgsl!("rows/rows")).size("TEAM", team).set("ROWS", rows).set("LEN", len);
        kernel.set("PARTS", parts).set("PART_LEN", part_len);
        RowKernel { kernel, team, groups: (rows * parts).div_ceil((threads / team) as usize) }
    }
}
