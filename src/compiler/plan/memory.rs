//! Gives every value a place. Intermediate ones share an arena, by their lifetimes in waves.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::arena::{Address, Allocator};
use super::data::{Buffer, BufferKind, Guard, Place, Plan, Port, PortShard};
use crate::compiler::fused::Ir;
use crate::compiler::lower::{Access, Launch, Scratch, Shard, shards};
use crate::dtype::TensorInfo;
use crate::error::{Error, Result};
use crate::graph::ir::{Value, ValueType};
use crate::graph::prim::Leaf;
use crate::limits::Limits;
use crate::options::Options;

/// The strictest descriptor alignment that Vulkan allows a device.
const ALIGNMENT: u64 = 256;
const GUARD_BYTES: u64 = 256;

/// A shard of a tensor, which is placed as a whole. All versions of a state tensor are one.
pub(super) type TensorId = usize;

/// The kind of memory that a tensor lies in.
#[derive(Clone, Copy, PartialEq, Eq)]
enum MemoryKind {
    Arena,
    Inputs,
    Outputs,
    Constants,
    Counters,
    Weight,
    State,
    /// Takes no memory, or that of another tensor.
    Nowhere,
}

/// The graph's values and the scratch values of lowering.
pub(super) struct Tensors {
    tensors: Vec<(Shard, MemoryKind)>,
    /// Each value's shards.
    values: Vec<Range<TensorId>>,
    /// The position in `values` of each node's output 0. Its other outputs follow.
    first_of_node: Vec<usize>,
}

impl Tensors {
    pub fn new(ir: &Ir, scratch: &[Scratch], limits: &Limits) -> Self {
        let mut all = Self { tensors: Vec::new(), values: Vec::new(), first_of_node: Vec::new() };
        let storage = ir.storage();
        all.first_of_node.resize(ir.id_bound(), 0);
        for (id, node) in ir.nodes() {
            let (name, memory) = match node.leaf() {
                Some(Leaf::Input(name)) => (&**name, MemoryKind::Inputs),
                Some(Leaf::Weight(name)) => (&**name, MemoryKind::Weight),
                Some(Leaf::State(name)) => (&**name, MemoryKind::State),
                Some(Leaf::Constant(_)) => ("", MemoryKind::Constants),
                None if !node.writes_state() => ("", MemoryKind::Arena),
                None | Some(Leaf::Iota) => ("", MemoryKind::Nowhere),
            };
            all.first_of_node[id] =
                if storage[id] == id { all.values.len() } else { all.first_of_node[storage[id]] };
            node.outputs.iter().for_each(|of| all.add(name, of, memory, limits));
        }
        for Scratch { of, is_counter } in scratch {
            all.first_of_node.push(all.values.len());
            all.add(
                "",
                of,
                if *is_counter { MemoryKind::Counters } else { MemoryKind::Arena },
                limits,
            );
        }
        for (_, value) in &ir.outputs {
            all.shards_of(*value).for_each(|id| all.tensors[id].1 = MemoryKind::Outputs);
        }
        all
    }

    fn add(&mut self, name: &str, of: &ValueType, memory: MemoryKind, limits: &Limits) {
        let (first, info) = (self.tensors.len(), TensorInfo::new(name, of.dtype, &of.shape));
        self.tensors.extend(shards(&info, limits).into_iter().map(|shard| (shard, memory)));
        self.values.push(first..self.tensors.len());
    }

    fn shards_of(&self, value: Value) -> Range<TensorId> {
        self.values[self.first_of_node[value.node] + usize::from(value.output)].clone()
    }

    fn shard(&self, id: TensorId) -> &Shard {
        &self.tensors[id].0
    }

    pub fn count(&self) -> usize {
        self.tensors.len()
    }

    pub fn is_transient(&self, id: TensorId) -> bool {
        self.tensors[id].1 == MemoryKind::Arena
    }

    /// Each access's tensor and bytes, and whether it writes.
    pub fn accesses<'a>(
        &'a self,
        launch: &'a Launch,
    ) -> impl Iterator<Item = (TensorId, Range<u64>, bool)> + 'a {
        launch.accesses.iter().map(|Access { value, bytes, writes }| {
            let shards = self.shards_of(*value);
            let later = &self.tensors[shards.start + 1..shards.end];
            let id = shards.start + later.partition_point(|(shard, _)| shard.start <= bytes.start);
            let start = self.shard(id).start;
            (id, bytes.start - start..bytes.end - start, *writes)
        })
    }

    /// The accesses to tensors that a run may write. Only these can conflict.
    pub fn mutable_accesses<'a>(
        &'a self,
        launch: &'a Launch,
    ) -> impl Iterator<Item = (TensorId, Range<u64>, bool)> + 'a {
        self.accesses(launch).filter(|(id, ..)| {
            !matches!(
                self.tensors[*id].1,
                MemoryKind::Weight | MemoryKind::Inputs | MemoryKind::Constants
            )
        })
    }
}

/// The first and the last wave that use a tensor, and the first launch that does.
#[derive(Clone, Copy)]
struct Lifetime {
    first: usize,
    last: usize,
    launch: usize,
}

/// Where each tensor starts.
pub(super) struct Places(pub Vec<Option<(Place, u64)>>);

impl Places {
    /// The place of a tensor that a launch or the host uses.
    pub fn of(&self, id: TensorId) -> (Place, u64) {
        self.0[id].expect("every tensor in use has a place")
    }
}

pub(super) struct Placer<'a> {
    pub tensors: &'a Tensors,
    pub launches: &'a [Launch],
    pub waves: &'a [usize],
    pub limits: &'a Limits,
    pub options: &'a Options,
}

impl Placer<'_> {
    /// Fills in the plan's buffers, ports, weights, state and guards. `outputs` describes the
    /// graph's outputs as the user built them.
    pub fn place(&self, ir: &Ir, outputs: Vec<TensorInfo>, plan: &mut Plan) -> Result<Places> {
        let lifetimes = self.lifetimes();
        let mut places = Places(vec![None; lifetimes.len()]);
        let kinds = [
            (MemoryKind::Arena, BufferKind::Arena),
            (MemoryKind::Inputs, BufferKind::Inputs),
            (MemoryKind::Outputs, BufferKind::Outputs),
            (MemoryKind::Constants, BufferKind::Constants(Vec::new())),
            (MemoryKind::Counters, BufferKind::Counters),
        ];
        for (memory, kind) in kinds {
            let is_port = matches!(memory, MemoryKind::Inputs | MemoryKind::Outputs);
            let is_needed = |&id: &TensorId| lifetimes[id].is_some() || is_port;
            let members: Vec<TensorId> = self.members(memory).filter(is_needed).collect();
            let is_guarded =
                self.options.guards && matches!(memory, MemoryKind::Arena | MemoryKind::Outputs);
            let reuse = (memory == MemoryKind::Arena && !is_guarded).then_some(&lifetimes[..]);
            let margin = if is_guarded { GUARD_BYTES } else { 0 };
            // A device's limit leaves room for the guards of a full shard.
            let capacity = self.limits.max_buffer_bytes / ALIGNMENT * ALIGNMENT;
            let mut allocator = Allocator::new(capacity.saturating_add(2 * margin));
            for (id, (buffer, start)) in self.allocate(&members, reuse, margin, &mut allocator)? {
                let buffer = plan.buffers.len() + buffer;
                places.0[id] = Some((Place::Buffer(buffer), start + margin));
                if let Some(lifetime) = lifetimes[id].filter(|_| is_guarded) {
                    let shard = self.tensors.shard(id);
                    // Quantized rows are padded on the device.
                    let is_padded = shard.info.dtype.is_quantized();
                    let len = if is_padded { shard.bytes() } else { shard.gguf.len() as u64 };
                    let end = start + margin + len.next_multiple_of(4);
                    let owner = &self.launches[lifetime.launch].label;
                    let guard = |bytes| Guard { buffer, bytes, owner: owner.clone() };
                    plan.guards.extend([guard(start..start + margin), guard(end..end + margin)]);
                }
            }
            plan.buffers.extend(
                allocator.sizes().iter().map(|&bytes| Buffer { kind: kind.clone(), bytes }),
            );
        }

        for id in self.members(MemoryKind::Weight).filter(|&id| lifetimes[id].is_some()) {
            places.0[id] = Some((Place::Weight(plan.weights.len()), 0));
            plan.weights.push(self.tensors.shard(id).clone());
        }
        for id in self.members(MemoryKind::State) {
            places.0[id] = Some((Place::State(plan.state.len()), 0));
            plan.state.push(self.tensors.shard(id).clone());
        }
        let port_shard = |id: TensorId| match places.of(id) {
            (Place::Buffer(buffer), offset) => {
                PortShard { shard: self.tensors.shard(id).clone(), buffer, offset }
            }
            _ => unreachable!("inputs and outputs lie in the program's own buffers"),
        };
        let port = |value: Value, info| Port {
            info,
            shards: self.tensors.shards_of(value).map(port_shard).collect(),
        };
        for (id, node) in ir.nodes() {
            if let Some(Leaf::Input(name)) = node.leaf() {
                plan.inputs.push(port(Value::first(id), node.info(name)));
            }
        }
        let outputs = ir.outputs.iter().zip(outputs);
        plan.outputs = outputs.map(|((_, value), info)| port(*value, info)).collect();
        self.fill_constants(ir, &places, plan);
        Ok(places)
    }

    fn members(&self, memory: MemoryKind) -> impl Iterator<Item = TensorId> + '_ {
        (0..self.tensors.tensors.len()).filter(move |&id| self.tensors.tensors[id].1 == memory)
    }

    fn lifetimes(&self) -> Vec<Option<Lifetime>> {
        let mut lifetimes: Vec<Option<Lifetime>> = vec![None; self.tensors.tensors.len()];
        for (launch, &wave) in self.waves.iter().enumerate() {
            for (id, ..) in self.tensors.accesses(&self.launches[launch]) {
                let lifetime =
                    lifetimes[id].get_or_insert(Lifetime { first: wave, last: wave, launch });
                (lifetime.first, lifetime.last) =
                    (lifetime.first.min(wave), lifetime.last.max(wave));
            }
        }
        lifetimes
    }

    /// Each tensor gets `margin` bytes on either side. With `lifetimes`, memory is reused from the wave
    /// after a tensor's last, so reuse never adds a barrier.
    fn allocate(
        &self,
        members: &[TensorId],
        lifetimes: Option<&[Option<Lifetime>]>,
        margin: u64,
        allocator: &mut Allocator,
    ) -> Result<Vec<(TensorId, Address)>> {
        let size = |id| self.tensors.shard(id).bytes().next_multiple_of(ALIGNMENT) + 2 * margin;
        let waves = |id: TensorId| {
            lifetimes
                .and_then(|all| all[id])
                .map_or((0, usize::MAX), |life| (life.first, life.last))
        };
        let mut by_first_use = members.to_vec();
        by_first_use.sort_by_cached_key(|&id| (waves(id).0, Reverse(size(id))));

        let mut placed = Vec::with_capacity(members.len());
        let mut alive = BinaryHeap::<Reverse<(usize, Address, u64)>>::new();
        for id in by_first_use {
            let (first, last) = waves(id);
            while let Some(&Reverse((_, address, bytes))) =
                alive.peek().filter(|Reverse((end, ..))| *end < first)
            {
                allocator.free(address, bytes);
                alive.pop();
            }
            let address = allocator.allocate(size(id)).ok_or_else(|| {
                let TensorInfo { dtype, shape, .. } = &self.tensors.shard(id).info;
                let most = self.limits.max_buffer_bytes;
                Error::Unsupported(format!(
                    "a tensor {dtype} {shape} cannot be divided among buffers of {most} bytes"
                ))
            })?;
            alive.push(Reverse((last, address, size(id))));
            placed.push((id, address));
        }
        Ok(placed)
    }

    fn fill_constants(&self, ir: &Ir, places: &Places, plan: &mut Plan) {
        for (node, leaf) in ir.nodes().map(|(id, node)| (id, node.leaf())) {
            let Some(Leaf::Constant(data)) = leaf else { continue };
            for id in self.tensors.shards_of(Value::first(node)) {
                if let Some((Place::Buffer(buffer), offset)) = places.0[id]
                    && let Buffer { kind: BufferKind::Constants(contents), bytes } =
                        &mut plan.buffers[buffer]
                {
                    let data = &data[self.tensors.shard(id).gguf.clone()];
                    contents.resize(*bytes as usize, 0);
                    contents[offset as usize..][..data.len()].copy_from_slice(data);
                }
            }
        }
    }
}
