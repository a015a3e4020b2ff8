//! Which device, which memory, which subgroup size: pure functions over plain data.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

use ash::vk::{MemoryPropertyFlags as Flags, QueueFlags};

use crate::limits::DeviceKind as Kind;

/// The host-visible window into device memory, where the firmware has not enlarged it.
const SMALL_HEAP_BYTES: u64 = 256 << 20;

/// Orders the devices that may be used without being named. `facts` gives a kind and a memory size.
pub(crate) fn by_preference<T>(mut devices: Vec<T>, facts: impl Fn(&T) -> (Kind, u64)) -> Vec<T> {
    devices.retain(|device| matches!(facts(device).0, Kind::Discrete | Kind::Integrated));
    devices.sort_by_key(|device| (facts(device).0 != Kind::Discrete, Reverse(facts(device).1)));
    devices
}

/// Prefers a family without graphics, which keeps long dispatches from stalling the desktop.
pub(super) fn queue_family(families: impl IntoIterator<Item = QueueFlags>) -> Option<usize> {
    let able =
        families.into_iter().enumerate().filter(|(_, can)| can.contains(QueueFlags::COMPUTE));
    able.min_by_key(|(_, can)| can.contains(QueueFlags::GRAPHICS)).map(|(family, _)| family)
}

/// The size nearest to 32.
pub(super) fn subgroup_size(offered: RangeInclusive<u32>) -> Option<u32> {
    [32, 16, 64, 8, 128, 4].into_iter().find(|size| offered.contains(size))
}

/// The largest buffer that can be both created and allocated.
pub(super) fn max_buffer_bytes(max_allocation: u64, max_buffer: Option<u64>) -> u64 {
    // A driver may want more memory for a buffer than its size.
    const PADDING: u64 = 2 << 20;
    // Drivers that state no limit on buffers count their bytes in 32 bits.
    max_allocation.min(max_buffer.unwrap_or(1 << 32)).saturating_sub(PADDING) / PADDING * PADDING
}

/// A GPU's cores, as its vendor's extension counts them.
#[derive(Clone, Copy, Debug)]
pub(super) enum Cores {
    Nvidia(u32),
    Amd(u32),
    Unknown,
}

/// The number of cores, and cautious rates of arithmetic and of memory traffic.
pub(super) fn speed(kind: Kind, cores: Cores) -> (u32, f64, f64) {
    let (guess, flops, bytes) = match kind {
        Kind::Discrete => (24, 2e12, 1e11),
        Kind::Integrated | Kind::Virtual => (6, 2e11, 1.5e10),
        Kind::Software | Kind::Cpu => (4, 2e9, 2e9),
    };
    let (count, core_flops, core_bytes) = match cores {
        Cores::Nvidia(count @ 1..) => (count, 3e11, 7.5e9),
        Cores::Amd(count @ 1..) => (count, 1e11, 4e9),
        _ => return (guess, flops, bytes),
    };
    match kind {
        Kind::Discrete => (count, f64::from(count) * core_flops, f64::from(count) * core_bytes),
        _ => (count, flops, bytes),
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct MemoryType {
    pub index: u32,
    pub flags: Flags,
    pub heap: usize,
    pub heap_bytes: u64,
}

/// What memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Usage {
    /// Kernels read and write it.
    Device,
    /// The host reads and writes it, and copies reach it.
    Host,
    /// The host writes it, and kernels read it at full speed. Not every device has any.
    Direct,
}

pub(super) fn memory_type(usage: Usage, kind: Kind, types: &[MemoryType]) -> Option<MemoryType> {
    let plain =
        Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT | Flags::HOST_CACHED;
    let rank = |memory: &MemoryType| {
        let has = |flag| memory.flags.contains(flag);
        let (local, visible) = (has(Flags::DEVICE_LOCAL), has(Flags::HOST_VISIBLE));
        // An integrated GPU's local heap may be just a small carve-out of the host's memory.
        let is_carve_out = kind == Kind::Integrated && memory.heap_bytes < 1 << 30;
        match usage {
            _ if !plain.contains(memory.flags) => None,
            Usage::Device => Some(([local && !is_carve_out, true], memory.heap_bytes, !visible)),
            Usage::Host => visible.then_some((
                [has(Flags::HOST_CACHED), !local],
                memory.heap_bytes,
                has(Flags::HOST_COHERENT),
            )),
            Usage::Direct => (local && visible && memory.heap_bytes > SMALL_HEAP_BYTES)
                .then_some(([has(Flags::HOST_COHERENT), true], memory.heap_bytes, true)),
        }
    };
    // Among equals, Vulkan lists the faster type first.
    let ranked = types.iter().filter_map(|memory| Some((rank(memory)?, *memory)));
    ranked.min_by_key(|(rank, _)| Reverse(*rank)).map(|(_, memory)| memory)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn a_discrete_gpu_beats_a_larger_integrated_one() {
        let order = |devices: &[(Kind, u64)]| by_preference(devices.to_vec(), |device| *device);
        let (discrete, integrated) = ((Kind::Discrete, 12 * GIB), (Kind::Integrated, 32 * GIB));
        let (small, software) = ((Kind::Discrete, 4 * GIB), (Kind::Software, 64 * GIB));
        assert_eq!(order(&[integrated, discrete]), [discrete, integrated]);
        assert_eq!(order(&[discrete, integrated]), [discrete, integrated]);
        assert_eq!(order(&[software, small, discrete]), [discrete, small]);
        assert_eq!(order(&[software]), []);
    }

    #[test]
    fn subgroups_are_as_near_to_32_as_offered() {
        let sizes = [32..=64, 8..=32, 64..=64, 8..=16, 4..=4, 1..=1].map(subgroup_size);
        assert_eq!(sizes, [Some(32), Some(32), Some(64), Some(16), Some(4), None]);
    }

    #[test]
    fn a_buffer_stays_below_both_limits() {
        let reported = [(2 * GIB, Some(4 * GIB - 1)), (u64::MAX, Some(8 * GIB)), (u64::MAX, None)];
        let mib = reported.map(|(allocation, buffer)| max_buffer_bytes(allocation, buffer) >> 20);
        assert_eq!(mib, [2046, 8190, 4094]);
    }

    fn choices(kind: Kind, types: &[(Flags, u64)]) -> [Option<u32>; 3] {
        let describe =
            |(index, &(flags, heap_bytes))| MemoryType { index, flags, heap: 0, heap_bytes };
        let types: Vec<_> = (0..).zip(types).map(describe).collect();
        [Usage::Device, Usage::Host, Usage::Direct]
            .map(|usage| memory_type(usage, kind, &types).map(|memory| memory.index))
    }

    #[test]
    fn weights_avoid_the_small_host_visible_heap() {
        let (local, host) = (Flags::DEVICE_LOCAL, Flags::HOST_VISIBLE | Flags::HOST_COHERENT);
        let mut types = [
            (local | host, GIB / 4),
            (Flags::empty(), 64 * GIB),
            (local | Flags::DEVICE_COHERENT_AMD, 8 * GIB),
            (local, 8 * GIB),
            (host, 64 * GIB),
            (host | Flags::HOST_CACHED, 64 * GIB),
        ];
        assert_eq!(choices(Kind::Discrete, &types), [Some(3), Some(5), None]);
        types[0].1 = 8 * GIB;
        assert_eq!(choices(Kind::Discrete, &types), [Some(3), Some(5), Some(0)]);
    }

    #[test]
    fn an_integrated_gpu_uses_its_large_heap() {
        let (local, host) = (Flags::DEVICE_LOCAL, Flags::HOST_VISIBLE | Flags::HOST_COHERENT);
        let carved = [(local, GIB / 4), (host, 16 * GIB), (host | Flags::HOST_CACHED, 16 * GIB)];
        assert_eq!(choices(Kind::Integrated, &carved), [Some(1), Some(2), None]);
        let incoherent = local | Flags::HOST_VISIBLE | Flags::HOST_CACHED;
        let unified = [(local | host, 16 * GIB), (incoherent, 16 * GIB)];
        assert_eq!(choices(Kind::Integrated, &unified), [Some(0), Some(1), Some(0)]);
    }
}
