//! Turns a plan into descriptor sets and command buffers.

use std::ops::Range;
use std::sync::Arc;

use ash::vk;

use super::commands::{Commands, Party, Recorder};
use super::context::{Context, Owned};
use super::memory::Mapped;
use super::pipelines::Pipeline;
use super::tensors::Region;
use crate::error::{Error, Result};
use crate::plan::{Binding, BufferKind, Dispatch, Place, Plan};

/// What `Options::guards` fills memory with: a NaN in every float type.
pub(super) const POISON: u8 = 0xff;

/// The memory of every `Place`.
pub(super) struct Memory {
    pub buffers: Vec<Region>,
    pub weights: Vec<Region>,
    pub state: Vec<Region>,
    /// For each of `buffers` that holds inputs or outputs, the host's side of it: a copy, or the
    /// buffer itself.
    pub mapped: Vec<Option<Mapped>>,
    /// Receives the plan's guards, one after another.
    pub guards: Option<Mapped>,
}

impl Memory {
    /// Buffers are not robust, so a range that is out of bounds must not reach the driver.
    fn describe(&self, binding: &Binding, label: &str) -> Result<vk::DescriptorBufferInfo> {
        let region = match binding.place {
            Place::Buffer(index) => self.buffers.get(index),
            Place::Weight(index) => self.weights.get(index),
            Place::State(index) => self.state.get(index),
        };
        let Range { start, end } = binding.bytes;
        let region = region.filter(|region| start < end && end <= region.bytes);
        let region = region
            .ok_or_else(|| Error::Internal(format!("{label}: {binding:?} is out of bounds")))?;
        Ok(vk::DescriptorBufferInfo {
            buffer: region.buffer.raw,
            offset: region.offset + start,
            range: end - start,
        })
    }
}

/// A plan with all that its commands use.
pub(super) struct Linked {
    pub context: Arc<Context>,
    pub plan: Plan,
    /// One for each dispatch.
    sets: Vec<vk::DescriptorSet>,
    _pool: Owned<vk::DescriptorPool>,
    pipelines: Vec<Arc<Pipeline>>,
    pub memory: Memory,
}

impl Linked {
    /// Writes the descriptors, which never change afterwards.
    pub fn new(
        context: &Arc<Context>,
        plan: Plan,
        pipelines: Vec<Arc<Pipeline>>,
        memory: Memory,
    ) -> Result<Self> {
        let mut buffers = Vec::new();
        for Dispatch { label, bindings, pipeline, .. } in &plan.dispatches {
            if bindings.len() != plan.pipelines[*pipeline].bindings as usize {
                return Err(Error::Internal(format!("{label} has the wrong number of bindings")));
            }
            for binding in bindings {
                buffers.push(memory.describe(binding, label)?);
            }
        }

        let ty = vk::DescriptorType::STORAGE_BUFFER;
        let sizes = [vk::DescriptorPoolSize { ty, descriptor_count: buffers.len().max(1) as u32 }];
        let max_sets = plan.dispatches.len().max(1) as u32;
        let info = vk::DescriptorPoolCreateInfo::default().max_sets(max_sets).pool_sizes(&sizes);
        // SAFETY: no count is 0.
        let pool = context.create("create a descriptor pool", |device| unsafe {
            device.create_descriptor_pool(&info, None)
        })?;
        let layout = |dispatch: &Dispatch| pipelines[dispatch.pipeline].layout.set.raw;
        let layouts: Vec<_> = plan.dispatches.iter().map(layout).collect();
        let mut sets = Vec::new();
        if !layouts.is_empty() {
            let info = vk::DescriptorSetAllocateInfo::default()
                .descriptor_pool(pool.raw)
                .set_layouts(&layouts);
            // SAFETY: no other thread knows the pool.
            sets = context.call("allocate descriptors", |device| unsafe {
                device.allocate_descriptor_sets(&info)
            })?;
        }

        let targets = sets.iter().zip(&plan.dispatches);
        let targets = targets.flat_map(|(&set, dispatch)| {
            (0..dispatch.bindings.len() as u32).map(move |at| (set, at))
        });
        let writes = targets.zip(buffers.chunks(1)).map(|((set, binding), buffer)| {
            let write = vk::WriteDescriptorSet::default().dst_set(set).dst_binding(binding);
            write.descriptor_type(ty).buffer_info(buffer)
        });
        // SAFETY: each set has those bindings, and each range lies in its buffer.
        unsafe { context.device.update_descriptor_sets(&writes.collect::<Vec<_>>(), &[]) };
        Ok(Self { context: context.clone(), plan, sets, _pool: pool, pipelines, memory })
    }

    /// One command buffer for each segment. The first takes the inputs in, and the last hands the
    /// outputs back, so a short run is a single submission.
    ///
    /// With `queries`, dispatch `i` runs alone, between timestamps `2i` and `2i + 1`.
    pub fn record(&self, queries: Option<vk::QueryPool>) -> Result<Commands> {
        let count = self.plan.segments.len().max(1);
        let mut commands = Commands::new(&self.context, count)?;
        for index in 0..count {
            let dispatches =
                self.plan.segments.get(index).map_or(0..0, |segment| segment.dispatches.clone());
            let work = format!("segment {} of {count} ({})", index + 1, self.summary(&dispatches));
            commands.record(index, work, |recorder| {
                if index == 0 {
                    queries.inspect(|&pool| recorder.reset_queries(pool, 2 * self.sets.len()));
                    self.prologue(recorder);
                }
                recorder.barrier(Party::device(), Party::KERNELS);
                self.dispatch(recorder, dispatches, queries);
                if index + 1 == count {
                    self.epilogue(recorder);
                }
            })?;
        }
        Ok(commands)
    }

    fn summary(&self, dispatches: &Range<usize>) -> String {
        const SHOWN_AT_EACH_END: usize = 4;
        let mut labels: Vec<_> =
            self.plan.dispatches[dispatches.clone()].iter().map(|each| &*each.label).collect();
        let hidden = SHOWN_AT_EACH_END..labels.len().saturating_sub(SHOWN_AT_EACH_END);
        let note = format!("{} more", hidden.len());
        if !hidden.is_empty() {
            labels.splice(hidden, [&*note]);
        }
        labels.join("; ")
    }

    fn dispatch(
        &self,
        recorder: &mut Recorder,
        range: Range<usize>,
        queries: Option<vk::QueryPool>,
    ) {
        for index in range.clone() {
            let dispatch = &self.plan.dispatches[index];
            match queries {
                Some(pool) => recorder.timestamp(pool, 2 * index),
                None if dispatch.barrier && index != range.start => {
                    recorder.barrier(Party::KERNELS, Party::KERNELS)
                }
                None => {}
            }
            recorder.dispatch(dispatch, &self.pipelines[dispatch.pipeline], self.sets[index]);
            if let Some(pool) = queries {
                recorder.barrier(Party::KERNELS, Party::KERNELS);
                recorder.timestamp(pool, 2 * index + 1);
            }
        }
    }

    /// Each of the plan's buffers, with its copy on the host if it has one.
    fn buffers(&self) -> impl Iterator<Item = (&BufferKind, &Region, Option<&Mapped>)> {
        let memory = self.memory.buffers.iter().zip(&self.memory.mapped);
        self.plan.buffers.iter().zip(memory).map(|(buffer, (region, mapped))| {
            let copy =
                mapped.as_ref().filter(|mapped| !Arc::ptr_eq(&mapped.buffer, &region.buffer));
            (&buffer.kind, region, copy)
        })
    }

    /// Only the arena needs a barrier first. The other buffers are this program's own, and the
    /// host has waited for its last run.
    fn prologue(&self, recorder: &Recorder) {
        let has_guards = self.memory.guards.is_some();
        if has_guards {
            recorder.barrier(Party::device(), Party::COPIES);
        }
        for (kind, Region { buffer, bytes, .. }, copy) in self.buffers() {
            match (kind, copy) {
                (BufferKind::Inputs, Some(copy)) => {
                    recorder.copy(&copy.buffer, 0, buffer, 0, *bytes)
                }
                (BufferKind::Counters, _) => recorder.fill(buffer, *bytes, 0),
                (BufferKind::Arena | BufferKind::Outputs, _) if has_guards => {
                    recorder.fill(buffer, *bytes, POISON)
                }
                _ => {}
            }
        }
    }

    fn epilogue(&self, recorder: &Recorder) {
        recorder.barrier(Party::device(), Party::COPIES);
        for (kind, region, copy) in self.buffers() {
            if let (BufferKind::Outputs, Some(copy)) = (kind, copy) {
                recorder.copy(&region.buffer, 0, &copy.buffer, 0, region.bytes);
            }
        }
        if let Some(copies) = &self.memory.guards {
            let mut start = 0;
            for guard in self.plan.guards.iter().filter(|guard| !guard.bytes.is_empty()) {
                let (from, len) =
                    (&self.memory.buffers[guard.buffer], guard.bytes.end - guard.bytes.start);
                recorder.copy(&from.buffer, guard.bytes.start, &copies.buffer, start, len);
                start += len;
            }
        }
        recorder.barrier(Party::COPIES, Party::HOST);
    }
}
