//! Where each value lies: in the caller's memory, or in a buffer that is reused once it is dead.

use std::collections::HashMap;
use std::mem;

use bytemuck::Zeroable;
use smallvec::SmallVec;

use crate::backend::memory_budget::Reservation;
use crate::error::{Error, Result};
use crate::graph::ir::{Ir, Node, NodeId, Role, Value, ValueType};
use crate::graph::prim::Leaf;

/// The memory that the caller of a run provides.
#[derive(Default)]
pub(super) struct Sources<'a, 'state> {
    pub inputs: &'a [&'a [u8]],
    pub weights: &'a [&'a [u8]],
    pub state: &'a [&'state mut [u8]],
}

/// Where readers find a node's value.
#[derive(Clone, Copy)]
enum Place {
    Input(usize),
    Weight(usize),
    State(usize),
    Node,
}

pub(super) struct Memory {
    places: Vec<Place>,
    /// For each node, the buffer of each output. A state write stages its values in one.
    assigned: Vec<SmallVec<[usize; 2]>>,
    /// Words, so that they are aligned for every element type.
    buffers: Vec<Vec<u32>>,
    /// Those that hold no output, and their sizes in words. They are empty between runs.
    borrowed: Vec<(usize, usize)>,
    _outputs: Vec<Reservation>,
}

/// The buffers that programs which take turns share.
#[derive(Default)]
pub(crate) struct Scratch {
    /// A stack for each size class.
    stacks: HashMap<u32, Vec<Vec<u32>>>,
    reservations: Vec<Reservation>,
}

impl Scratch {
    /// The bytes that it grows by when these buffers are borrowed from it.
    fn shortfall(&self, borrowed: &[(usize, usize)]) -> u64 {
        let mut stacks: HashMap<_, _> =
            self.stacks.iter().map(|(class, stack)| (class, stack.iter().rev())).collect();
        let missing = borrowed.iter().map(|&(_, len)| {
            let spare = stacks.get_mut(&class(len)).and_then(Iterator::next);
            len.saturating_sub(spare.map_or(0, Vec::len))
        });
        bytes_in(missing)
    }
}

fn bytes_in(lens: impl Iterator<Item = usize>) -> u64 {
    lens.map(|words| words as u64).fold(0, u64::saturating_add).saturating_mul(4)
}

/// Counts so many bytes for a purpose against the device's memory. Allocating alone would not fail,
/// since the host promises zeroed memory that it does not have, and ends the process later.
pub(super) type Reserve<'a> = &'a dyn Fn(&str, u64) -> Result<Vec<Reservation>>;

impl Memory {
    /// Allocates the outputs, and grows `scratch` to hold all else.
    pub fn new(ir: &Ir, scratch: &mut Scratch, reserve: Reserve<'_>) -> Result<Self> {
        let (assigned, sizes) = assign_buffers(ir);
        let outputs = ir.outputs.iter().map(|(_, value)| value);
        let outputs =
            Vec::from_iter(outputs.filter_map(|it| assigned[it.node].get(usize::from(it.output))));
        let lens = sizes.iter().map(|bytes| bytes.div_ceil(4)).enumerate();
        let (kept, borrowed): (Vec<_>, Vec<_>) = lens.partition(|it| outputs.contains(&&it.0));
        let _outputs = reserve("the outputs", bytes_in(kept.iter().map(|it| it.1)))?;
        let growth = reserve("intermediate results", scratch.shortfall(&borrowed))?;

        let mut buffers = vec![Vec::new(); sizes.len()];
        for (buffer, len) in kept {
            buffers[buffer] = zeroed(len)?;
        }
        let mut memory = Self { places: places(ir), assigned, buffers, borrowed, _outputs };
        let outcome = memory.borrow(scratch);
        memory.give_back(scratch);
        outcome?;
        scratch.reservations.extend(growth);
        Ok(memory)
    }

    /// Takes buffers for a run, and allocates those that are missing.
    pub fn borrow(&mut self, scratch: &mut Scratch) -> Result<()> {
        for &(buffer, len) in &self.borrowed {
            let spare = scratch.stacks.get_mut(&class(len)).and_then(Vec::pop);
            self.buffers[buffer] =
                spare.filter(|it| it.len() >= len).map_or_else(|| zeroed(len), Ok)?;
        }
        Ok(())
    }

    pub fn give_back(&mut self, scratch: &mut Scratch) {
        for &(buffer, len) in self.borrowed.iter().rev() {
            scratch
                .stacks
                .entry(class(len))
                .or_default()
                .push(mem::take(&mut self.buffers[buffer]));
        }
    }

    pub fn bytes<'a>(&'a self, value: Value, ir: &'a Ir, sources: &Sources<'a, '_>) -> &'a [u8] {
        match (self.places[value.node], ir[value.node].leaf()) {
            (Place::Input(index), _) => sources.inputs[index],
            (Place::Weight(index), _) => sources.weights[index],
            (Place::State(index), _) => sources.state[index],
            (Place::Node, Some(Leaf::Constant(bytes))) => bytes,
            (Place::Node, _) => {
                let buffer = self.assigned[value.node][usize::from(value.output)];
                &bytemuck::cast_slice(&self.buffers[buffer])[..size(ir.value_type(value))]
            }
        }
    }

    /// Which state tensor a node writes.
    pub fn state_index(&self, write: NodeId) -> usize {
        let Place::State(index) = self.places[write] else { unreachable!("not a state write") };
        index
    }

    /// Moves a node's output buffers out, so that it can fill them while it reads the others.
    pub fn lend(&mut self, id: NodeId) -> SmallVec<[Vec<u32>; 2]> {
        self.assigned[id].iter().map(|&buffer| mem::take(&mut self.buffers[buffer])).collect()
    }

    pub fn take_back(&mut self, id: NodeId, lent: SmallVec<[Vec<u32>; 2]>) {
        for (&buffer, words) in self.assigned[id].iter().zip(lent) {
            self.buffers[buffer] = words;
        }
    }
}

pub(super) fn is_computed(node: &Node) -> bool {
    node.leaf().is_none_or(|leaf| *leaf == Leaf::Iota)
}

pub(super) fn size(of: &ValueType) -> usize {
    of.dtype.bytes(of.shape.elements())
}

/// Like `vec![0; len]`, but a size that the host cannot provide is an error.
pub(super) fn zeroed<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| exhausted::<T>(len))
}

/// Likewise for `Vec::with_capacity`.
pub(super) fn with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(len).map_err(|_| exhausted::<T>(len))?;
    Ok(items)
}

fn exhausted<T>(len: usize) -> Error {
    let bytes = len.saturating_mul(size_of::<T>());
    Error::OutOfMemory(format!("the host cannot allocate {bytes} bytes; use smaller tensors"))
}

fn places(ir: &Ir) -> Vec<Place> {
    let next = |count: &mut usize| mem::replace(count, *count + 1);
    let (mut inputs, mut weights, mut state) = (0, 0, 0);
    let mut places = vec![Place::Node; ir.id_bound()];
    for (id, node) in ir.nodes() {
        places[id] = match (node.leaf(), node.input(Role::Destination)) {
            (Some(Leaf::Input(_)), _) => Place::Input(next(&mut inputs)),
            (Some(Leaf::Weight(_)), _) => Place::Weight(next(&mut weights)),
            (Some(Leaf::State(_)), _) => Place::State(next(&mut state)),
            (_, Some(old)) => places[old.value.node],
            (_, None) => Place::Node,
        };
    }
    places
}

/// Only values whose sizes are within a factor of two share a buffer, which bounds the waste.
fn class(size: usize) -> u32 {
    size.checked_ilog2().unwrap_or(0)
}

/// Gives each output a buffer that holds no live value. Returns those, and each buffer's bytes.
fn assign_buffers(ir: &Ir) -> (Vec<SmallVec<[usize; 2]>>, Vec<usize>) {
    let mut last_reader: Vec<NodeId> = (0..ir.id_bound()).collect();
    for (id, node) in ir.nodes() {
        let read = node.inputs.iter().map(|(_, operand)| operand.value.node);
        read.filter(|&read| !ir[read].writes_state()).for_each(|read| last_reader[read] = id);
    }
    for (_, value) in &ir.outputs {
        last_reader[value.node] = NodeId::MAX;
    }

    let mut free: HashMap<u32, Vec<usize>> = HashMap::new();
    let mut sizes: Vec<usize> = Vec::new();
    let mut assigned = vec![SmallVec::<[usize; 2]>::new(); ir.id_bound()];
    for (id, node) in ir.nodes().filter(|(_, node)| is_computed(node)) {
        for bytes in node.outputs.iter().map(size) {
            let buffer = free.entry(class(bytes)).or_default().pop().unwrap_or_else(|| {
                sizes.push(0);
                sizes.len() - 1
            });
            sizes[buffer] = sizes[buffer].max(bytes);
            assigned[id].push(buffer);
        }
        for touched in node.inputs.iter().map(|(_, operand)| operand.value.node).chain([id]) {
            if last_reader[touched] == id {
                last_reader[touched] = NodeId::MAX;
                for &buffer in &assigned[touched] {
                    free.entry(class(sizes[buffer])).or_default().push(buffer);
                }
            }
        }
    }
    (assigned, sizes)
}
