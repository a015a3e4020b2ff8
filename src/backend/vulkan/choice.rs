//! Which device, which queue, which memory: pure functions over plain data.

use std::cmp::Reverse;

use ash::vk::{DriverId, MemoryPropertyFlags as Flags, QueueFlags};

use super::maker::driver_rank;
use crate::limits::DeviceKind as Kind;

/// The host-visible window into device memory, where the firmware has not enlarged it.
const SMALL_HEAP_BYTES: u64 = 256 << 20;

/// What decides between devices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Candidate {
    pub kind: Kind,
    pub memory_bytes: u64,
    /// The vendor's and the device's ids, which are the same under each of a GPU's drivers.
    pub product: [u32; 2],
    pub driver: DriverId,
}

/// Orders the devices that may be used without being named. A GPU's worse drivers come last, since
/// they may report more memory or another kind.
pub(crate) fn by_preference<T>(mut devices: Vec<T>, facts: impl Fn(&T) -> Candidate) -> Vec<T> {
    devices.retain(|device| matches!(facts(device).kind, Kind::Discrete | Kind::Integrated));
    let all: Vec<_> = devices.iter().map(&facts).collect();
    devices.sort_by_key(|device| {
        let Candidate { kind, memory_bytes, product, driver } = facts(device);
        let is_better =
            |it: &&Candidate| it.product == product && driver_rank(it.driver) < driver_rank(driver);
        (all.iter().filter(is_better).count(), kind != Kind::Discrete, Reverse(memory_bytes))
    });
    devices
}

/// Prefers a family without graphics, which keeps long dispatches from stalling the desktop.
pub(super) fn queue_family(families: impl IntoIterator<Item = QueueFlags>) -> Option<usize> {
    let able =
        families.into_iter().enumerate().filter(|(_, can)| can.contains(QueueFlags::COMPUTE));
    able.min_by_key(|(_, can)| can.contains(QueueFlags::GRAPHICS)).map(|(family, _)| family)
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

/// The memory for kernels, with one type for each heap, in the order in which they are filled. All
/// heaps of an integrated GPU are the host's memory, so it uses them all.
pub(super) fn device_memory(kind: Kind, types: &[MemoryType]) -> Vec<MemoryType> {
    let (mut chosen, mut left) = (Vec::new(), types.to_vec());
    while let Some(memory) = memory_type(Usage::Device, kind, &left) {
        chosen.push(memory);
        left.retain(|it| {
            kind == Kind::Integrated && it.heap != memory.heap && it.heap_bytes > SMALL_HEAP_BYTES
        });
    }
    chosen
}

/// Which of some heaps gets a buffer: the first that has room, or else the one with the most.
pub(super) fn heap_for(bytes: u64, rooms: &[u64]) -> usize {
    let roomiest = || (0..rooms.len()).max_by_key(|&heap| rooms[heap]);
    rooms.iter().position(|&room| room >= bytes).or_else(roomiest).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn gpu(kind: Kind, gib: u64, product: u32, driver: DriverId) -> Candidate {
        Candidate { kind, memory_bytes: gib * GIB, product: [0x1002, product], driver }
    }

    fn order(devices: &[Candidate]) -> Vec<Candidate> {
        by_preference(devices.to_vec(), |device| *device)
    }

    #[test]
    fn a_discrete_gpu_beats_a_larger_integrated_one() {
        let of = |kind, gib| gpu(kind, gib, gib as u32, DriverId::MESA_RADV);
        let (discrete, integrated) = (of(Kind::Discrete, 12), of(Kind::Integrated, 32));
        let (small, software) = (of(Kind::Discrete, 4), of(Kind::Software, 64));
        assert_eq!(order(&[integrated, discrete]), [discrete, integrated]);
        assert_eq!(order(&[discrete, integrated]), [discrete, integrated]);
        assert_eq!(order(&[software, small, discrete]), [discrete, small]);
        assert_eq!(order(&[software]), []);
    }

    #[test]
    fn a_gpu_gets_its_best_driver() {
        let radv = gpu(Kind::Discrete, 15, 1, DriverId::MESA_RADV);
        let amdvlk = gpu(Kind::Discrete, 16, 1, DriverId::AMD_OPEN_SOURCE);
        let dozen = gpu(Kind::Discrete, 17, 1, DriverId::MESA_DOZEN);
        assert_eq!(order(&[dozen, amdvlk, radv]), [radv, amdvlk, dozen]);
        // Another GPU's better driver does not count against it.
        let other = gpu(Kind::Integrated, 32, 2, DriverId::MESA_RADV);
        assert_eq!(order(&[other, amdvlk]), [amdvlk, other]);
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
    fn an_integrated_gpu_fills_its_carve_out_and_then_the_shared_heap() {
        let (local, host) = (Flags::DEVICE_LOCAL, Flags::HOST_VISIBLE | Flags::HOST_COHERENT);
        let heaps = [2 * GIB, 16 * GIB, GIB / 4];
        let types = [(local, 0), (host, 1), (local | host, 2), (host | Flags::HOST_CACHED, 1)];
        let describe =
            |(index, (flags, heap))| MemoryType { index, flags, heap, heap_bytes: heaps[heap] };
        let types: Vec<_> = (0..).zip(types).map(describe).collect();
        let chosen = |kind| Vec::from_iter(device_memory(kind, &types).iter().map(|it| it.index));
        assert_eq!(chosen(Kind::Integrated), [0, 1]);
        assert_eq!(chosen(Kind::Discrete), [0]);

        assert_eq!(heap_for(GIB, &[GIB, 16 * GIB]), 0);
        assert_eq!(heap_for(GIB, &[GIB - 1, 16 * GIB]), 1);
        assert_eq!(heap_for(GIB, &[GIB / 4, GIB / 2]), 1);
    }

    #[test]
    fn an_integrated_gpu_prefers_its_large_heap_to_a_tiny_one() {
        let (local, host) = (Flags::DEVICE_LOCAL, Flags::HOST_VISIBLE | Flags::HOST_COHERENT);
        let carved = [(local, GIB / 4), (host, 16 * GIB), (host | Flags::HOST_CACHED, 16 * GIB)];
        assert_eq!(choices(Kind::Integrated, &carved), [Some(1), Some(2), None]);
        let incoherent = local | Flags::HOST_VISIBLE | Flags::HOST_CACHED;
        let unified = [(local | host, 16 * GIB), (incoherent, 16 * GIB)];
        assert_eq!(choices(Kind::Integrated, &unified), [Some(0), Some(1), Some(0)]);
    }
}
