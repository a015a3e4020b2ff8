//! How much memory the host has, within the limit of the process's container.

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct HostMemory {
    pub total: u64,
    /// What can be had without swapping. That includes what caches files.
    pub free: u64,
}

impl HostMemory {
    /// On a system that does not tell, the allocator's refusal is the limit.
    pub fn now() -> Self {
        Self::measure().unwrap_or(Self { total: u64::MAX, free: u64::MAX })
    }

    fn measure() -> Option<Self> {
        let mut system = System::new().ok()?;
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        // Not `available_memory`, which on macOS includes what other programs use.
        let machine = Self::of(system.total_memory(), system.used_memory());
        let pid = sysinfo::get_current_pid().ok()?;
        let details = ProcessRefreshKind::nothing();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, details);
        // Not the group's `free_memory`, which a download's cached pages bring to nothing.
        let group = system.process(pid).and_then(|process| process.cgroup_limits());
        let memory = group.map_or(machine, |it| machine.within(Self::of(it.total_memory, it.rss)));
        (memory.total > 0).then_some(memory)
    }

    fn of(total: u64, used: u64) -> Self {
        Self { total, free: total.saturating_sub(used) }
    }

    fn within(self, other: Self) -> Self {
        Self { total: self.total.min(other.total), free: self.free.min(other.free) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn some_memory_is_in_use_and_a_container_can_only_lower_the_rest() {
        let HostMemory { total, free } = HostMemory::now();
        assert!(0 < free && free < total, "{free} of {total}");
        let machine = HostMemory::of(100, 70);
        assert_eq!(machine.within(HostMemory::of(20, 5)), HostMemory { total: 20, free: 15 });
        assert_eq!(machine.within(HostMemory::of(80, 5)), HostMemory { total: 80, free: 30 });
    }
}
