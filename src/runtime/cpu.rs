//! The CPU executor as a back end.

use std::collections::HashMap;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::backend::{
    Backend, Executable, Job, Run, StateMemory, WeightMemory, WeightSource, unresolved,
};
use super::host_memory::HostMemory;
use super::info::{DeviceId, DeviceInfo};
use super::weights::Weights;
use crate::backend::cpu::{CpuProgram, Scratch};
use crate::backend::memory_budget::{MemoryBudget, Reservation, size};
use crate::compiler::passes::simplify;
use crate::dtype::TensorInfo;
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::graph::prim::Leaf;
use crate::limits::{DeviceKind, Limits};
use crate::options::{Options, Precision};

/// Smaller requests skip the query of free host memory, which takes longer than compiling a small
/// program.
const MIN_CHECKED_BYTES: u64 = 1 << 20;

pub(super) fn info() -> DeviceInfo {
    DeviceInfo {
        id: DeviceId::Cpu,
        name: format!("CPU ({} threads)", rayon::current_num_threads()),
        kind: DeviceKind::Cpu,
        driver: format!("vkgraph {}", env!("CARGO_PKG_VERSION")),
        pci_address: None,
        limits: Limits { memory_bytes: HostMemory::now().total, ..Limits::default() },
    }
}

#[derive(Clone)]
pub(super) struct Cpu {
    /// The `memory_bytes` that it was opened with.
    total: u64,
    /// What counts against `memory_bytes`.
    held: MemoryBudget,
    /// What is allocated, as opposed to mapped.
    allocated: MemoryBudget,
    /// The most that the host was seen to have free.
    most_free: Arc<AtomicU64>,
}

impl Cpu {
    pub fn new(limits: &Limits) -> Self {
        let (held, allocated, most_free) = Default::default();
        Self { total: limits.memory_bytes, held, allocated, most_free }
    }

    /// The most that may be allocated in all. The host counts zeroed memory as free until it is
    /// written, so what it has free now is only one bound.
    fn host_budget(&self) -> u64 {
        let free = HostMemory::now().free;
        let most_free = self.most_free.fetch_max(free, Ordering::Relaxed).max(free);
        most_free.min(free.saturating_add(self.allocated.used()))
    }

    fn bytes(&self, tensors: &[TensorInfo]) -> u64 {
        tensors.iter().map(|info| self.footprint(info)).fold(0, u64::saturating_add)
    }

    fn reserve(&self, purpose: &str, bytes: u64, limits: &Limits) -> Result<Vec<Reservation>> {
        let budget = if bytes < MIN_CHECKED_BYTES { u64::MAX } else { self.host_budget() };
        Ok(vec![
            self.held.reserve(purpose, bytes, limits.memory_bytes)?,
            self.allocated.reserve(purpose, bytes, budget)?,
        ])
    }
}

impl Backend for Cpu {
    fn footprint(&self, info: &TensorInfo) -> u64 {
        info.bytes() as u64
    }

    fn free_memory(&self, limits: &Limits) -> u64 {
        let on_host = self.host_budget().saturating_sub(self.allocated.used());
        limits.memory_bytes.saturating_sub(self.held.used()).min(on_host)
    }

    fn pages_weights(&self, limits: &Limits) -> bool {
        limits.memory_bytes >= self.total
    }

    fn load(
        &self,
        tensors: &[TensorInfo],
        from: WeightSource,
        limits: &Limits,
    ) -> Result<WeightMemory> {
        const PURPOSE: &str = "the weights";
        let _reservation = match from {
            WeightSource::Slices(_) => self.reserve(PURPOSE, self.bytes(tensors), limits)?,
            _ if self.pages_weights(limits) => Vec::new(),
            _ => vec![self.held.reserve(PURPOSE, self.bytes(tensors), limits.memory_bytes)?],
        };
        Ok(Arc::new(HostWeights { source: from.into_owned(), _reservation }))
    }

    fn state(&self, tensors: &[TensorInfo], limits: &Limits) -> Result<Arc<dyn StateMemory>> {
        let reservations = [(None, self.reserve("the state", self.bytes(tensors), limits)?)].into();
        let (cpu, tensors) = (self.clone(), Mutex::new(zeroed(tensors)?));
        Ok(Arc::new(HostState { cpu, tensors, scratch: Mutex::default(), reservations }))
    }

    fn prepare(&self, graph: &Graph, _: &Limits, _: &Options) -> Result<()> {
        graph.check()
    }

    fn compile(&self, job: &Job) -> Result<Box<dyn Executable>> {
        // The reference runs the graph as it was built, and so checks the passes too.
        let ir = match job.options.precision {
            Precision::Exact => job.graph.to_ir()?,
            Precision::MatchWeights => simplify(job.graph.to_ir()?),
        };
        let (mut weights, mut state_positions) = (Vec::new(), Vec::new());
        for (_, node) in ir.nodes() {
            match node.leaf() {
                Some(Leaf::Weight(name)) => {
                    let (set, position) = job.weight(name)?;
                    weights.push(HostWeight { set, position, name: name.clone() });
                }
                Some(Leaf::State(name)) => state_positions.push(job.state_position(name)?),
                _ => {}
            }
        }
        let state: Arc<HostState> = job.state()?;
        let reserve = |purpose: &str, bytes| self.reserve(purpose, bytes, job.limits);
        let program = CpuProgram::new(ir, job.options.precision, &mut state.scratch(), &reserve)?;
        Ok(Box::new(HostProgram {
            _reservation: reserve("the inputs", self.bytes(job.inputs))?,
            inputs: zeroed(job.inputs)?,
            program,
            weights,
            state,
            state_positions,
        }))
    }
}

fn zeroed(tensors: &[TensorInfo]) -> Result<Vec<Vec<u8>>> {
    let allocate = |info: &TensorInfo| {
        bytemuck::try_zeroed_vec(info.bytes()).map_err(|()| {
            Error::OutOfMemory(format!("the host refused {} for {info}", size(info.bytes() as u64)))
        })
    };
    tensors.iter().map(allocate).collect()
}

struct HostWeights {
    source: WeightSource<'static>,
    _reservation: Vec<Reservation>,
}

pub(super) struct HostWeight {
    set: Arc<HostWeights>,
    position: usize,
    name: Arc<str>,
}

impl HostWeight {
    /// From sets that were loaded on the CPU.
    pub fn find(sets: &[&Weights], name: &str) -> Result<Self> {
        let found = sets.iter().find_map(|set| set.memory_of(name));
        let (memory, position) = found.ok_or_else(|| unresolved(name))?;
        let set = memory.clone().downcast().map_err(|_| unresolved(name))?;
        Ok(Self { set, position, name: name.into() })
    }

    pub fn bytes(&self) -> Result<&[u8]> {
        self.set.source.data(self.position, &self.name)
    }
}

struct HostState {
    cpu: Cpu,
    tensors: Mutex<Vec<Vec<u8>>>,
    scratch: Mutex<Scratch>,
    /// That of the first allocation, and one for each tensor that was resized.
    reservations: HashMap<Option<usize>, Vec<Reservation>>,
}

impl HostState {
    fn scratch(&self) -> MutexGuard<'_, Scratch> {
        self.scratch.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Vec<u8>>> {
        // After a panic, `State` refuses everything but a reset.
        self.tensors.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl StateMemory for HostState {
    fn zero(&self) -> Result<()> {
        self.lock().iter_mut().for_each(|bytes| bytes.fill(0));
        Ok(())
    }

    fn write(&self, tensor: usize, bytes: &[u8]) -> Result<()> {
        self.lock()[tensor].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, tensor: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.lock()[tensor]);
        Ok(())
    }

    fn resize(
        &mut self,
        tensor: usize,
        [old, new]: [&TensorInfo; 2],
        limits: &Limits,
    ) -> Result<()> {
        let reservation = self.cpu.reserve("the state", self.cpu.footprint(new), limits)?;
        let (mut bytes, kept) =
            (zeroed(slice::from_ref(new))?.remove(0), old.bytes().min(new.bytes()));
        bytes[..kept].copy_from_slice(&self.lock()[tensor][..kept]);
        self.lock()[tensor] = bytes;
        self.reservations.insert(Some(tensor), reservation);
        Ok(())
    }
}

/// Its lists are in the order of the graph's nodes.
struct HostProgram {
    program: CpuProgram,
    inputs: Vec<Vec<u8>>,
    weights: Vec<HostWeight>,
    state: Arc<HostState>,
    state_positions: Vec<usize>,
    _reservation: Vec<Reservation>,
}

impl Executable for HostProgram {
    fn set(&mut self, input: usize, bytes: &[u8]) -> Result<()> {
        self.inputs[input].copy_from_slice(bytes);
        Ok(())
    }

    fn submit(&mut self, _: Run) -> Result<()> {
        let inputs: Vec<_> = self.inputs.iter().map(Vec::as_slice).collect();
        let weights = self.weights.iter().map(HostWeight::bytes).collect::<Result<Vec<_>>>()?;
        let mut tensors = self.state.lock();
        let mut all: Vec<_> = tensors.iter_mut().map(Vec::as_mut_slice).collect();
        let declared = self.state_positions.iter().map(|&at| std::mem::take(&mut all[at]));
        self.program.run(
            &inputs,
            &weights,
            &mut declared.collect::<Vec<_>>(),
            &mut self.state.scratch(),
        )
    }

    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    fn get(&mut self, output: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(self.program.output(output));
        Ok(())
    }
}
