//! A device's vk-mem allocator, and the memory type for each usage.

use ash::vk;

use super::adapter::Adapter;
use super::choice::{self, MemoryType, Usage};
use crate::error::{Error, Result};

/// Small buffers share blocks of up to this size, so little memory lies unused.
const BLOCK_BYTES: u64 = 64 << 20;

pub(super) struct Allocator {
    pub raw: vk_mem::Allocator,
    /// One or more, in the order in which their heaps are filled.
    pub device: Vec<MemoryType>,
    pub host: MemoryType,
    pub direct: Option<MemoryType>,
}

/// All buffers have the same usage, so that they allow the same memory types.
pub(super) fn buffer_info(bytes: u64) -> vk::BufferCreateInfo<'static> {
    use vk::BufferUsageFlags as Usage;
    let usage = Usage::STORAGE_BUFFER | Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
    vk::BufferCreateInfo::default().size(bytes).usage(usage)
}

impl Allocator {
    /// The allocator must be dropped before `device` is closed.
    pub fn new(adapter: &Adapter, device: &ash::Device) -> Result<Self> {
        let action = "create an allocator";
        // SAFETY: the buffer is only asked what memory it could have.
        let allowed = adapter.instance.call(action, || unsafe {
            let probe = device.create_buffer(&buffer_info(256), None)?;
            let requirements = device.get_buffer_memory_requirements(probe);
            device.destroy_buffer(probe, None);
            Ok(requirements.memory_type_bits)
        })?;
        let mut types = adapter.memory_types.clone();
        types.retain(|memory| allowed >> memory.index & 1 == 1);
        let choose = |usage| choice::memory_type(usage, adapter.kind, &types);
        let on_device = choice::device_memory(adapter.kind, &types);
        let Some(host) = choose(Usage::Host).filter(|_| !on_device.is_empty()) else {
            return Err(Error::Unsupported(format!("{} has no memory for buffers", adapter.name)));
        };
        let mut info = vk_mem::AllocatorCreateInfo::new(&adapter.instance.raw, device, adapter.raw);
        info.vulkan_api_version = vk::API_VERSION_1_2;
        info.preferred_large_heap_block_size = BLOCK_BYTES;
        // SAFETY: the instance and the device outlive the allocator.
        let raw = adapter.instance.call(action, || unsafe { vk_mem::Allocator::new(info) })?;
        Ok(Self { raw, device: on_device, host, direct: choose(Usage::Direct) })
    }

    /// The memory for a new buffer that kernels use. Drivers overcommit a full heap rather than fail.
    pub fn device_memory_for(&self, adapter: &Adapter, bytes: u64) -> MemoryType {
        if let [only] = self.device[..] {
            return only;
        }
        let own = self.raw.get_heap_budgets().unwrap_or_default();
        let room = |&MemoryType { heap, heap_bytes, .. }: &MemoryType| {
            let used = own.get(heap).map_or(0, |it| it.statistics.blockBytes);
            adapter.heap_headroom(heap).unwrap_or(u64::MAX).min(heap_bytes.saturating_sub(used))
        };
        self.device[choice::heap_for(bytes, &Vec::from_iter(self.device.iter().map(room)))]
    }

    /// Whether buffers for the host take from a heap that the budget is for.
    pub fn is_unified(&self) -> bool {
        self.device.iter().any(|memory| memory.heap == self.host.heap)
    }
}
