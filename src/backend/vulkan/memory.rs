//! Buffers, through vk-mem.

use std::ops::Range;
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use ash::vk;
use vk_mem::Alloc;

use super::allocator::buffer_info;
use super::choice::{MemoryType, Usage};
use super::context::Context;
use super::instance::failure;
use crate::backend::memory_budget::{Reservation, size};
use crate::error::{Error, Result};
use crate::limits::Limits;

/// A Vulkan buffer. The `Commands` that use it must drop first.
pub(super) struct Buffer {
    pub raw: vk::Buffer,
    pub bytes: u64,
    /// An application's buffer has none.
    allocation: Option<vk_mem::Allocation>,
    context: Arc<Context>,
}

impl Buffer {
    /// Device memory, with undefined contents.
    pub fn new(context: &Arc<Context>, bytes: u64) -> Result<Self> {
        Self::allocate(
            context,
            bytes,
            context.allocator.device_memory_for(&context.adapter, bytes),
            vk_mem::AllocationCreateFlags::empty(),
        )
    }

    /// # Safety
    ///
    /// `raw` is a buffer of the device, like ours in usage, with at least `bytes` bound to memory.
    /// It outlives the result.
    pub unsafe fn adopt(context: &Arc<Context>, raw: vk::Buffer, bytes: u64) -> Self {
        Self { raw, bytes, allocation: None, context: context.clone() }
    }

    pub fn is_adopted(&self) -> bool {
        self.allocation.is_none()
    }

    fn allocation(&self) -> &vk_mem::Allocation {
        self.allocation.as_ref().expect("only buffers of our own are mapped")
    }

    fn allocate(
        context: &Arc<Context>,
        bytes: u64,
        memory: MemoryType,
        flags: vk_mem::AllocationCreateFlags,
    ) -> Result<Self> {
        let placement = vk_mem::AllocationCreateInfo {
            flags,
            memory_type_bits: 1 << memory.index,
            ..Default::default()
        };
        let (raw, allocation) = context.call(&format!("allocate {}", size(bytes)), |_| {
            // SAFETY: the description is valid, and vk-mem refuses a size of 0.
            unsafe { context.allocator.raw.create_buffer(&buffer_info(bytes), &placement) }
        })?;
        Ok(Self { raw, bytes, allocation: Some(allocation), context: context.clone() })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.context.can_destroy()
            && let Some(allocation) = &mut self.allocation
        {
            // SAFETY: the commands that used it waited for their submissions when dropped.
            unsafe { self.context.allocator.raw.destroy_buffer(self.raw, allocation) };
        }
    }
}

/// A part of a buffer, which it keeps alive.
#[derive(Clone)]
pub(crate) struct Region {
    pub(super) buffer: Arc<Buffer>,
    pub(super) offset: u64,
    pub(super) bytes: u64,
    /// Keeps the memory counted against the budget.
    pub(super) _reservation: Arc<Reservation>,
}

impl Region {
    /// A buffer of its own, with undefined contents. `purpose` names it in errors.
    pub fn new(context: &Arc<Context>, purpose: &str, bytes: u64, limits: &Limits) -> Result<Self> {
        let _reservation = Arc::new(context.reserve(purpose, bytes, limits)?);
        Ok(Self { buffer: Arc::new(Buffer::new(context, bytes)?), offset: 0, bytes, _reservation })
    }

    /// The same in the host's memory, with where it is mapped. That needs no flushes.
    pub fn on_host(
        context: &Arc<Context>,
        bytes: u64,
        limits: &Limits,
    ) -> Result<(Self, NonNull<u8>)> {
        let like_any_memory =
            vk::MemoryPropertyFlags::HOST_CACHED | vk::MemoryPropertyFlags::HOST_COHERENT;
        if !context.allocator.host.flags.contains(like_any_memory) {
            let lack = "this device cannot reach memory that the host caches";
            return Err(Error::Unsupported(lack.to_owned()));
        }
        let _reservation = Arc::new(context.reserve("a host buffer", 0, limits)?);
        let Mapped { buffer, start } = Mapped::new(context, bytes, Usage::Host)?;
        Ok((Self { buffer, offset: 0, bytes, _reservation }, start))
    }

    pub fn part(&self, offset: u64, bytes: u64) -> Self {
        Self { offset: self.offset + offset, bytes, ..self.clone() }
    }

    /// Its buffer, and its bytes there.
    pub fn place(&self) -> (vk::Buffer, Range<u64>) {
        (self.buffer.raw, self.offset..self.offset + self.bytes)
    }
}

/// A buffer that the host can access, but only while no submission uses it.
pub(super) struct Mapped {
    pub buffer: Arc<Buffer>,
    start: NonNull<u8>,
}

// SAFETY: the pointer is to memory that `buffer` owns, and that no other `Mapped` points to.
unsafe impl Send for Mapped {}

impl Mapped {
    /// `Usage::Direct` memory where asked for and present, and host memory otherwise.
    pub fn new(context: &Arc<Context>, bytes: u64, usage: Usage) -> Result<Self> {
        let allocator = &context.allocator;
        let memory = allocator.direct.filter(|_| usage == Usage::Direct).unwrap_or(allocator.host);
        let buffer =
            Buffer::allocate(context, bytes, memory, vk_mem::AllocationCreateFlags::MAPPED)?;
        let start = allocator.raw.get_allocation_info(buffer.allocation()).mapped_data;
        let start = NonNull::new(start.cast())
            .ok_or_else(|| failure("map a buffer", vk::Result::ERROR_MEMORY_MAP_FAILED))?;
        Ok(Self { buffer: Arc::new(buffer), start })
    }

    /// Lets `fill` write a range, and flushes it if the memory is not coherent.
    pub fn write(&mut self, range: Range<u64>, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let Buffer { bytes, context, .. } = &*self.buffer;
        // SAFETY: the whole buffer is mapped, and `&mut self` is the only way to it.
        let whole = unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), *bytes as usize) };
        fill(&mut whole[range.start as usize..range.end as usize]);
        let flushed = context.allocator.raw.flush_allocation(
            self.buffer.allocation(),
            range.start,
            range.end - range.start,
        );
        flushed.map_err(|result| failure("flush memory", result))
    }

    /// Reads a range, after invalidating it if the memory is not coherent.
    pub fn read(&self, range: Range<u64>) -> Result<&[u8]> {
        let Buffer { bytes, context, .. } = &*self.buffer;
        let (allocator, allocation) = (&context.allocator.raw, self.buffer.allocation());
        let invalidated =
            allocator.invalidate_allocation(allocation, range.start, range.end - range.start);
        invalidated.map_err(|result| failure("invalidate memory", result))?;
        // SAFETY: the whole buffer is mapped, and writing it takes `&mut self`.
        let whole = unsafe { slice::from_raw_parts(self.start.as_ptr(), *bytes as usize) };
        Ok(&whole[range.start as usize..range.end as usize])
    }
}
