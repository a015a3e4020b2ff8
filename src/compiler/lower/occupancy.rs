//! How well a workgroup suits a device's [`Core`]. Without one, every workgroup suits.
//!
//! Each kernel estimates its own registers. The estimates are fitted to what Mesa's compiler for
//! Intel reports, which needs the most: see `vkgraph plan --statistics`.

use crate::limits::{Core, Limits};

/// What a workgroup takes of a core.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    pub threads: u32,
    /// Of each thread.
    pub registers: u32,
    pub shared_bytes: u32,
}

impl Demand {
    pub fn spills(self, limits: &Limits) -> bool {
        limits.core.is_some_and(|core| self.registers > self.most_registers(core))
    }

    fn most_registers(self, core: Core) -> u32 {
        core.thread_registers.min(core.registers / self.threads)
    }

    /// The workgroups that a core holds at once.
    pub fn resident(self, core: Core) -> u32 {
        // Only Intel's compiler needs the whole estimate, and its cores have registers for all threads.
        let by_registers = core.registers / self.threads / (self.registers * 7 / 8).max(1);
        by_registers.min(core.shared_bytes / self.shared_bytes.max(1)).max(1)
    }

    /// 0 if the core stays busy. Each halving of its threads below that adds 3, and a spill far more.
    pub fn penalty(self, limits: &Limits) -> f64 {
        let Some(core) = limits.core else { return 0.0 };
        let excess = |wanted: u32, had: u32| (f64::from(wanted) / f64::from(had)).log2().max(0.0);
        let spilled = excess(self.registers, self.most_registers(core).max(1));
        let idle = excess(core.busy_threads, self.resident(core) * self.threads);
        3.0 * idle + if spilled > 0.0 { 16.0 * (1.0 + spilled) } else { 0.0 }
    }
}

/// Whether tiled kernels load their next step while they multiply. With few registers, those are
/// better spent on sums, and other workgroups hide the wait.
pub(super) fn prefetches(limits: &Limits) -> bool {
    limits.core.is_none_or(|core| core.registers_of(1) > 128)
}

/// The registers of a product's main loop for a grid of matrices in each subgroup, with `steps` of
/// 32 along k between barriers.
pub(super) fn matrix_registers(limits: &Limits, side: u32, grid: [u32; 2], steps: u32) -> u32 {
    let each = side * side / limits.subgroup_size.unwrap_or(1);
    let sums = each * grid[0] * grid[1];
    match limits.matrix_block {
        // Intel's compiler keeps a second copy of the sums.
        Some(_) => 2 * sums + each / 2 * (grid[0] + grid[1] + steps - 1) + 26,
        // RDNA 3 holds each factor twice, so that one takes as much as a matrix of sums.
        None => sums + each * (grid[0] + 1) + 26,
    }
}
