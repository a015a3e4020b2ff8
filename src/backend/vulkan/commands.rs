//! Command buffers that are recorded, submitted any number of times, and waited for when dropped.

use std::ffi::CString;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};

use super::context::{Context, Owned};
use super::memory::Buffer;
use super::pipelines::Pipeline;
use super::queue::{Semaphores, SubmissionId};
use crate::compiler::plan::Piece;
use crate::error::Result;

/// Command buffers with a pool of their own, so that no two threads share a pool. Whatever the
/// commands use must drop after this does.
pub(super) struct Commands {
    pool: Owned<vk::CommandPool>,
    buffers: Vec<CommandBuffer>,
}

struct CommandBuffer {
    raw: vk::CommandBuffer,
    /// What it does, for errors.
    work: String,
    in_flight: Option<SubmissionId>,
}

impl Commands {
    pub fn new(context: &Arc<Context>, count: usize) -> Result<Self> {
        let info = vk::CommandPoolCreateInfo::default()
            .queue_family_index(context.adapter.queue_family)
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER);
        // SAFETY: the device has that queue family.
        let pool = context.create("create a command pool", |device| unsafe {
            device.create_command_pool(&info, None)
        })?;
        let info = vk::CommandBufferAllocateInfo::default()
            .command_pool(pool.raw)
            .command_buffer_count(count as u32);
        // SAFETY: no other thread knows the pool.
        let raw = context.call("allocate command buffers", |device| unsafe {
            device.allocate_command_buffers(&info)
        })?;
        let buffer = |raw| CommandBuffer { raw, work: String::new(), in_flight: None };
        Ok(Self { pool, buffers: raw.into_iter().map(buffer).collect() })
    }

    pub fn len(&self) -> usize {
        self.buffers.len()
    }

    /// Replaces the contents of one command buffer.
    pub fn record(
        &mut self,
        index: usize,
        work: String,
        record: impl FnOnce(&mut Recorder),
    ) -> Result<()> {
        self.wait(index, Instant::now())?;
        let (context, raw) = (&*self.pool.context, self.buffers[index].raw);
        self.buffers[index].work = work;
        // SAFETY: the buffer is not in flight, and `&mut self` gives this thread the pool.
        context.call("record commands", |device| unsafe {
            device.begin_command_buffer(raw, &vk::CommandBufferBeginInfo::default())?;
            record(&mut Recorder { context, raw, bound: vk::Pipeline::null() });
            device.end_command_buffer(raw)
        })
    }

    /// Submits a command buffer that was recorded.
    pub fn submit(&mut self, index: usize) -> Result<()> {
        // SAFETY: there are no semaphores.
        unsafe { self.submit_with(index, Semaphores::default()) }
    }

    /// # Safety
    ///
    /// The semaphores may be waited for and signalled, and live until that is done.
    pub unsafe fn submit_with(&mut self, index: usize, semaphores: Semaphores) -> Result<()> {
        if self.buffers[index].in_flight.is_some() {
            self.wait(index, Instant::now())?;
        }
        let (context, buffer) = (&self.pool.context, &mut self.buffers[index]);
        context.check()?;
        let failed = |result| context.queue.failure(result, &buffer.work);
        #[cfg(test)]
        context
            .faults()
            .submission()
            .and_then(|()| context.faults().allocation())
            .map_err(failed)?;
        // SAFETY: it is not in flight, and what it uses drops only after `self` has waited.
        buffer.in_flight =
            Some(unsafe { context.queue.submit(buffer.raw, semaphores) }.map_err(failed)?);
        Ok(())
    }

    /// Returns whether the submission had not finished yet.
    pub fn wait(&mut self, index: usize, poll_until: Instant) -> Result<bool> {
        let (context, buffer) = (&self.pool.context, &mut self.buffers[index]);
        let Some(submission) = buffer.in_flight else { return Ok(false) };
        let failed = |result| context.queue.failure(result, &buffer.work);
        let was_pending = context.queue.wait(submission, poll_until).map_err(failed)?;
        #[cfg(test)]
        context.faults().wait().map_err(failed)?;
        buffer.in_flight = None;
        Ok(was_pending)
    }

    /// Returns whether any submission had not finished yet.
    pub fn wait_for_all(&mut self) -> Result<bool> {
        let poll_until = self.pool.context.queue.polling_deadline();
        let mut was_pending = false;
        for index in 0..self.len() {
            was_pending |= self.wait(index, poll_until)?;
        }
        self.pool.context.check().map(|()| was_pending)
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        // A failure is safe to ignore: a lost device uses no memory, and the objects of a hung one
        // are leaked.
        (0..self.len()).for_each(|index| _ = self.wait(index, Instant::now()));
    }
}

/// A command buffer while it is recorded. Barriers are up to the caller.
pub(super) struct Recorder<'a> {
    context: &'a Context,
    raw: vk::CommandBuffer,
    bound: vk::Pipeline,
}

/// One side of a barrier.
#[derive(Clone, Copy)]
pub(super) struct BarrierScope {
    stages: Stage,
    writes: Access,
    reads: Access,
}

impl BarrierScope {
    pub const KERNELS: Self = Self {
        stages: Stage::COMPUTE_SHADER,
        writes: Access::SHADER_WRITE,
        reads: Access::SHADER_READ,
    };
    pub const COPIES: Self = Self {
        stages: Stage::TRANSFER,
        writes: Access::TRANSFER_WRITE,
        reads: Access::TRANSFER_READ,
    };
    pub const HOST: Self =
        Self { stages: Stage::HOST, writes: Access::empty(), reads: Access::HOST_READ };

    /// Kernels and copies.
    pub fn device() -> Self {
        let (a, b) = (Self::KERNELS, Self::COPIES);
        Self { stages: a.stages | b.stages, writes: a.writes | b.writes, reads: a.reads | b.reads }
    }
}

impl Recorder<'_> {
    /// Makes what `later` does wait for, and see, all that `earlier` did on the queue.
    pub fn barrier(&self, earlier: BarrierScope, later: BarrierScope) {
        let memory = [vk::MemoryBarrier::default()
            .src_access_mask(earlier.writes)
            .dst_access_mask(later.writes | later.reads)];
        let (device, flags) = (&self.context.device, vk::DependencyFlags::empty());
        // SAFETY: the buffer is recording, and a compute queue has these stages.
        unsafe {
            device.cmd_pipeline_barrier(
                self.raw,
                earlier.stages,
                later.stages,
                flags,
                &memory,
                &[],
                &[],
            )
        };
    }

    pub fn copy(&self, from: &Buffer, from_offset: u64, to: &Buffer, to_offset: u64, bytes: u64) {
        assert!(from_offset + bytes <= from.bytes && to_offset + bytes <= to.bytes);
        let region = vk::BufferCopy { src_offset: from_offset, dst_offset: to_offset, size: bytes };
        // SAFETY: the buffer is recording, and the ranges were checked.
        unsafe { self.context.device.cmd_copy_buffer(self.raw, from.raw, to.raw, &[region]) };
    }

    /// `offset` and `bytes` are multiples of 4.
    pub fn fill(&self, buffer: &Buffer, offset: u64, bytes: u64, byte: u8) {
        assert!(offset + bytes <= buffer.bytes);
        let word = u32::from_ne_bytes([byte; 4]);
        // SAFETY: the buffer is recording, and the range was checked.
        unsafe { self.context.device.cmd_fill_buffer(self.raw, buffer.raw, offset, bytes, word) };
    }

    /// `set` has the layout of `pipeline`, and holds the bindings of the piece's dispatch.
    pub fn dispatch(
        &mut self,
        piece: &Piece,
        label: &str,
        pipeline: &Pipeline,
        set: vk::DescriptorSet,
    ) {
        let (device, raw, layout) = (&self.context.device, self.raw, pipeline.layout.pipeline.raw);
        let (point, stage) = (vk::PipelineBindPoint::COMPUTE, vk::ShaderStageFlags::COMPUTE);
        let (groups, [x, y, z]) = ([piece.groups.start, piece.groups.end], piece.grid);
        // SAFETY: the buffer is recording, and the plan was checked against the device's limits.
        unsafe {
            if let Some(labels) = &self.context.labels {
                let name = CString::new(label).unwrap_or_default();
                labels.cmd_begin_debug_utils_label(
                    raw,
                    &vk::DebugUtilsLabelEXT::default().label_name(&name),
                );
            }
            if std::mem::replace(&mut self.bound, pipeline.raw.raw) != pipeline.raw.raw {
                device.cmd_bind_pipeline(raw, point, pipeline.raw.raw);
            }
            device.cmd_bind_descriptor_sets(raw, point, layout, 0, &[set], &[]);
            device.cmd_push_constants(raw, layout, stage, 0, bytemuck::bytes_of(&groups));
            if !pipeline.pushed.is_empty() {
                let (offset, values) = (size_of_val(&groups) as u32, &pipeline.pushed);
                device.cmd_push_constants(raw, layout, stage, offset, bytemuck::cast_slice(values));
            }
            device.cmd_dispatch(raw, x, y, z);
            if let Some(labels) = &self.context.labels {
                labels.cmd_end_debug_utils_label(raw);
            }
        }
    }

    /// Writes the time at which all earlier commands are done.
    pub fn timestamp(&self, pool: vk::QueryPool, query: usize) {
        // SAFETY: the buffer is recording, and `reset_queries` came before.
        unsafe {
            self.context.device.cmd_write_timestamp(
                self.raw,
                Stage::BOTTOM_OF_PIPE,
                pool,
                query as u32,
            )
        };
    }

    pub fn reset_queries(&self, pool: vk::QueryPool, queries: Range<usize>) {
        let (first, count) = (queries.start as u32, queries.len() as u32);
        // SAFETY: the buffer is recording, and the pool has those queries.
        unsafe { self.context.device.cmd_reset_query_pool(self.raw, pool, first, count) };
    }
}
