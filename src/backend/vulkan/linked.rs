//! A plan with the memory, pipelines and descriptors that its commands use.

use std::ops::Range;
use std::sync::Arc;

use ash::vk;

use super::arena::{Arena, HostBuffer, Purpose};
use super::choice::Usage;
use super::context::{Context, Owned};
use super::memory::{Buffer, Mapped, Region};
use super::pipelines::{Pipeline, Pipelines};
use super::quota::SetQuota;
use super::staging::{self, Upload};
use crate::compiler::plan::{self, Binding, BufferKind, Dispatch, Place, Plan};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::limits::Limits;

/// Inputs up to this size are written straight into device memory, which saves a copy in each run.
const DIRECT_INPUT_BYTES: u64 = 64 << 10;

/// The memory that a program uses but does not own.
pub(crate) struct Operands<'a> {
    /// One for each of the plan's weights.
    pub weights: Vec<Region>,
    /// One for each of the plan's state tensors.
    pub state: Vec<Region>,
    /// The caller keeps the runs of its programs from being submitted at the same time.
    pub arena: &'a Arena,
    /// Whether inputs and outputs are in the arena too. Then the caller sets the inputs, runs the
    /// program and gets its outputs before any other program's turn.
    pub shares_ports: bool,
}

impl Operands<'_> {
    /// A plan orders its dispatches as if no two tensors shared memory, which those that the user
    /// has placed might.
    fn check_disjoint(&self, plan: &Plan) -> Result<()> {
        let bindings = plan.dispatches.iter().flat_map(|dispatch| &dispatch.bindings);
        let mut is_written = vec![false; self.state.len()];
        for binding in bindings.filter(|binding| binding.writes) {
            if let Place::State(index) = binding.place {
                is_written[index] = true;
            }
        }
        let state = self.state.iter().zip(&plan.state).zip(is_written);
        let weights = self.weights.iter().zip(&plan.weights).map(|weight| (weight, false));
        let mut all: Vec<_> = state
            .chain(weights)
            .map(|((region, shard), writes)| (region.place(), shard, writes))
            .collect();
        all.sort_unstable_by_key(|((buffer, bytes), ..)| (*buffer, bytes.start));
        for (at, ((buffer, bytes), first, writes)) in all.iter().enumerate() {
            let mut within = all[at + 1..]
                .iter()
                .take_while(|((other, its), ..)| other == buffer && its.start < bytes.end);
            if let Some((_, second, _)) = within.find(|(.., also_writes)| writes | also_writes) {
                let (first, second) = (&first.info, &second.info);
                return Err(Error::Invalid(format!(
                    "{first} and {second} overlap, and one is written"
                )));
            }
        }
        Ok(())
    }
}

/// The memory of every `Place`.
pub(super) struct Memory {
    pub buffers: Vec<Region>,
    pub weights: Vec<Region>,
    pub state: Vec<Region>,
    /// For each of `buffers` that holds inputs or outputs.
    pub host: Vec<Option<HostBuffer>>,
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

pub(super) struct Linked {
    pub context: Arc<Context>,
    pub plan: Plan,
    /// One for each dispatch.
    pub sets: Vec<vk::DescriptorSet>,
    _pool: Owned<vk::DescriptorPool>,
    _quota: Option<SetQuota>,
    pub pipelines: Vec<Pipeline>,
    pub memory: Memory,
}

impl Linked {
    /// Writes the descriptors, which never change afterwards.
    pub fn new(
        context: &Arc<Context>,
        pipelines: &Pipelines,
        plan: Plan,
        operands: Operands,
        limits: &Limits,
    ) -> Result<Self> {
        operands.check_disjoint(&plan)?;
        let is_software = context.adapter.limits.is_software;
        let _quota = is_software.then(|| SetQuota::claim(plan.dispatches.len())).transpose()?;
        let memory = allocate(context, &plan, operands, limits)?;
        let pipelines = pipelines.build(&plan, limits)?;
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
        Ok(Self { context: context.clone(), plan, sets, _pool: pool, _quota, pipelines, memory })
    }
}

/// See `Options::direct_outputs`. Reads, and the atomics that store narrow types, would be slow.
fn is_written_to_host(plan: &Plan, index: usize) -> bool {
    const MOST_BYTES: u64 = 2 << 20;
    let plan::Buffer { kind, bytes } = &plan.buffers[index];
    let mut shards = plan.outputs.iter().flat_map(|port| &port.shards);
    let mut bindings = plan.dispatches.iter().flat_map(|dispatch| &dispatch.bindings);
    plan.direct_outputs
        && *kind == BufferKind::Outputs
        && *bytes <= MOST_BYTES
        && plan.guards.is_empty()
        && shards.all(|it| matches!(it.shard.info.dtype, DType::F32 | DType::I32))
        && bindings.all(|it| it.writes || it.place != Place::Buffer(index))
}

fn allocate(
    context: &Arc<Context>,
    plan: &Plan,
    operands: Operands,
    limits: &Limits,
) -> Result<Memory> {
    let is_direct = |bytes| bytes <= DIRECT_INPUT_BYTES && context.allocator.direct.is_some();
    let shared_as = |&plan::Buffer { ref kind, bytes }| {
        let shares = operands.shares_ports;
        match kind {
            BufferKind::Arena => Some(Purpose::Scratch),
            BufferKind::Inputs if shares && !is_direct(bytes) => Some(Purpose::Inputs),
            BufferKind::Outputs if shares => Some(Purpose::Outputs),
            _ => None,
        }
    };
    let reserved_bytes = |&plan::Buffer { ref kind, bytes }| match kind {
        // With unified memory, a large staging buffer counts against the same budget.
        BufferKind::Inputs | BufferKind::Outputs
            if context.allocator.is_unified() && bytes > DIRECT_INPUT_BYTES =>
        {
            2 * bytes
        }
        _ => bytes,
    };
    let own_bytes =
        plan.buffers.iter().filter(|it| shared_as(it).is_none()).map(reserved_bytes).sum();
    let reservation =
        Arc::new(context.reserve("inputs, outputs and constants", own_bytes, limits)?);
    let (mut buffers, mut host) = (Vec::new(), Vec::new());
    for (index, buffer @ &plan::Buffer { ref kind, bytes }) in plan.buffers.iter().enumerate() {
        if let Some(purpose) = shared_as(buffer) {
            let key = (purpose, plan.buffers[..index].iter().filter(|it| it.kind == *kind).count());
            buffers.push(operands.arena.region(context, key, bytes, limits)?);
            let staging = || operands.arena.staging(context, key, bytes);
            host.push((purpose != Purpose::Scratch).then(staging).transpose()?);
            continue;
        }
        let is_direct = *kind == BufferKind::Inputs && is_direct(bytes);
        let needs_no_copy = is_direct || is_written_to_host(plan, index);
        let usage = if is_direct { Usage::Direct } else { Usage::Host };
        let is_port = matches!(kind, BufferKind::Inputs | BufferKind::Outputs);
        let own = is_port.then(|| HostBuffer::new(context, bytes, usage)).transpose()?;
        let buffer = match &own {
            Some(own) if needs_no_copy => own.buffer.clone(),
            _ => Arc::new(Buffer::new(context, bytes)?),
        };
        buffers.push(Region { buffer, offset: 0, bytes, _reservation: reservation.clone() });
        host.push(own);
    }

    let constants =
        plan.buffers.iter().zip(&buffers).filter_map(|(buffer, to)| match &buffer.kind {
            BufferKind::Constants(bytes) => {
                Some(Upload { dtype: DType::I8, row_len: 1, bytes, to })
            }
            _ => None,
        });
    staging::upload(
        context,
        &constants.collect::<Vec<_>>(),
        staging::Source::State(&mut Vec::new()),
    )?;
    let guard_bytes: u64 =
        plan.guards.iter().map(|guard| guard.bytes.end - guard.bytes.start).sum();
    let guards =
        (guard_bytes > 0).then(|| Mapped::new(context, guard_bytes, Usage::Host)).transpose()?;
    Ok(Memory { buffers, weights: operands.weights, state: operands.state, host, guards })
}
