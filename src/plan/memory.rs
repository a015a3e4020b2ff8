//! Gives every value a place. Intermediate ones share an arena, by their lifetimes in waves.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::arena::{Address, Allocator};
use super::{Buffer, BufferKind, Guard, Place, Plan, Port};
use crate::dtype::{TensorInfo, planar};
use crate::error::{Error, Result};
use crate::graph::ir::{Ir, Op, Value, ValueType};
use crate::limits::Limits;
use crate::lower::{Launch, Scratch};
use crate::options::Options;

/// The strictest descriptor alignment that Vulkan allows a device.
const ALIGNMENT: u64 = 256;
const GUARD_BYTES: u64 = 256;

/// A piece of memory that is placed as a whole. All versions of a state tensor are one.
pub(super) type TensorId = usize;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Home {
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
    tensors: Vec<(TensorInfo, Home)>,
    /// The tensor of each node's output 0. Its other outputs follow.
    first_of_node: Vec<TensorId>,
}

impl Tensors {
    pub fn new(ir: &Ir, scratch: &[Scratch]) -> Self {
        let mut all = Self { tensors: Vec::new(), first_of_node: Vec::new() };
        let info = |name: &str, of: &ValueType| TensorInfo::new(name, of.dtype, &of.shape);
        for (id, (node, storage)) in ir.nodes.iter().zip(ir.storage()).enumerate() {
            let (name, home) = match &node.op {
                Op::Input(name) => (&**name, Home::Inputs),
                Op::Weight(name) => (&**name, Home::Weight),
                Op::State(name) => (&**name, Home::State),
                Op::Constant(_) => ("", Home::Constants),
                _ if node.op == Op::Iota || node.writes_state() => ("", Home::Nowhere),
                _ => ("", Home::Arena),
            };
            all.first_of_node.push(if storage == id {
                all.tensors.len()
            } else {
                all.first_of_node[storage]
            });
            all.tensors.extend(node.outputs.iter().map(|of| (info(name, of), home)));
        }
        for Scratch { of, is_counter } in scratch {
            all.first_of_node.push(all.tensors.len());
            all.tensors
                .push((info("", of), if *is_counter { Home::Counters } else { Home::Arena }));
        }
        for (_, value) in &ir.outputs {
            let id = all.of(*value);
            all.tensors[id].1 = Home::Outputs;
        }
        all
    }

    pub fn of(&self, value: Value) -> TensorId {
        self.first_of_node[value.node] + usize::from(value.output)
    }

    pub fn count(&self) -> usize {
        self.tensors.len()
    }

    pub fn is_transient(&self, id: TensorId) -> bool {
        self.tensors[id].1 == Home::Arena
    }

    /// Each access's tensor and bytes, and whether it writes.
    pub fn accesses<'a>(
        &'a self,
        launch: &'a Launch,
    ) -> impl Iterator<Item = (TensorId, Range<u64>, bool)> + 'a {
        launch
            .accesses
            .iter()
            .map(|access| (self.of(access.value), access.bytes.clone(), access.writes))
    }

    /// Those accesses that can conflict with others: to tensors that a run may write.
    pub fn contested<'a>(
        &'a self,
        launch: &'a Launch,
    ) -> impl Iterator<Item = (TensorId, Range<u64>, bool)> + 'a {
        self.accesses(launch).filter(|(id, ..)| {
            !matches!(self.tensors[*id].1, Home::Weight | Home::Inputs | Home::Constants)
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
    /// Of a tensor that a launch uses, or the host.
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
            (Home::Arena, BufferKind::Arena),
            (Home::Inputs, BufferKind::Inputs),
            (Home::Outputs, BufferKind::Outputs),
            (Home::Constants, BufferKind::Constants(Vec::new())),
            (Home::Counters, BufferKind::Counters),
        ];
        for (home, kind) in kinds {
            let is_needed = |&id: &TensorId| lifetimes[id].is_some() || home == Home::Inputs;
            let members: Vec<TensorId> = self.members(home).filter(is_needed).collect();
            let mut allocator =
                Allocator::new(self.limits.max_buffer_bytes / ALIGNMENT * ALIGNMENT);
            let is_guarded = self.options.guards && matches!(home, Home::Arena | Home::Outputs);
            let reuse = (home == Home::Arena && !is_guarded).then_some(&lifetimes[..]);
            let fence = if is_guarded { GUARD_BYTES } else { 0 };
            for (id, (buffer, start)) in self.allocate(&members, reuse, fence, &mut allocator)? {
                let buffer = plan.buffers.len() + buffer;
                places.0[id] = Some((Place::Buffer(buffer), start + fence));
                if let Some(lifetime) = lifetimes[id].filter(|_| is_guarded) {
                    let end = start
                        + fence
                        + (self.tensors.tensors[id].0.bytes() as u64).next_multiple_of(4);
                    let owner = &self.launches[lifetime.launch].label;
                    let guard = |bytes| Guard { buffer, bytes, owner: owner.clone() };
                    plan.guards.extend([guard(start..start + fence), guard(end..end + fence)]);
                }
            }
            plan.buffers.extend(
                allocator.sizes().iter().map(|&bytes| Buffer { kind: kind.clone(), bytes }),
            );
        }

        for id in self.members(Home::Weight).filter(|&id| lifetimes[id].is_some()) {
            places.0[id] = Some((Place::Weight(plan.weights.len()), 0));
            plan.weights.push(self.tensors.tensors[id].0.clone());
        }
        for id in self.members(Home::State) {
            places.0[id] = Some((Place::State(plan.state.len()), 0));
            plan.state.push(self.tensors.tensors[id].0.clone());
        }
        let port = |id: TensorId, info: TensorInfo| match places.of(id) {
            (Place::Buffer(buffer), offset) => Port { info, buffer, offset },
            _ => unreachable!("inputs and outputs lie in the program's own buffers"),
        };
        plan.inputs = self
            .members(Home::Inputs)
            .map(|id| port(id, self.tensors.tensors[id].0.clone()))
            .collect();
        plan.outputs = ir
            .outputs
            .iter()
            .zip(outputs)
            .map(|((_, value), info)| port(self.tensors.of(*value), info))
            .collect();
        self.fill_constants(ir, &places, plan);
        Ok(places)
    }

    fn members(&self, home: Home) -> impl Iterator<Item = TensorId> + '_ {
        (0..self.tensors.tensors.len()).filter(move |&id| self.tensors.tensors[id].1 == home)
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

    /// With `lifetimes`, memory is reused from the wave after a tensor's last. So reuse never
    /// adds a barrier.
    fn allocate(
        &self,
        members: &[TensorId],
        lifetimes: Option<&[Option<Lifetime>]>,
        fence: u64,
        allocator: &mut Allocator,
    ) -> Result<Vec<(TensorId, Address)>> {
        let info = |id: TensorId| &self.tensors.tensors[id].0;
        let size = |id| planar::tensor_bytes(info(id)).next_multiple_of(ALIGNMENT) + 2 * fence;
        let waves = |id: TensorId| {
            lifetimes
                .and_then(|all| all[id])
                .map_or((0, usize::MAX), |life| (life.first, life.last))
        };
        let mut by_birth = members.to_vec();
        by_birth.sort_by_cached_key(|&id| (waves(id).0, Reverse(size(id))));

        let mut placed = Vec::with_capacity(members.len());
        let mut alive = BinaryHeap::<Reverse<(usize, Address, u64)>>::new();
        for id in by_birth {
            let (first, last) = waves(id);
            while let Some(&Reverse((_, address, bytes))) =
                alive.peek().filter(|Reverse((end, ..))| *end < first)
            {
                allocator.free(address, bytes);
                alive.pop();
            }
            let address = allocator.allocate(size(id)).ok_or_else(|| {
                let TensorInfo { dtype, shape, .. } = info(id);
                let most = self.limits.max_buffer_bytes;
                Error::Unsupported(format!("a tensor {dtype} {shape} is larger than the {most} bytes that a buffer can hold on this device"))
            })?;
            alive.push(Reverse((last, address, size(id))));
            placed.push((id, address));
        }
        Ok(placed)
    }

    fn fill_constants(&self, ir: &Ir, places: &Places, plan: &mut Plan) {
        for (id, node) in ir.nodes.iter().enumerate() {
            if let Op::Constant(data) = &node.op
                && let Some((Place::Buffer(buffer), offset)) =
                    places.0[self.tensors.of(Value::first(id))]
                && let Buffer { kind: BufferKind::Constants(contents), bytes } =
                    &mut plan.buffers[buffer]
            {
                contents.resize(*bytes as usize, 0);
                contents[offset as usize..][..data.len()].copy_from_slice(data);
            }
        }
    }
}
