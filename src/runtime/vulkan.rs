//! A Vulkan device as a back end.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::backend::{
    Backend, Executable, Job, Run, StateMemory, WeightMemory, WeightSource, unresolved,
};
use super::info::{DeviceId, DeviceInfo};
use super::profile::{DispatchTime, Profile};
use crate::backend::vulkan::{
    self, Adapter, Arena, Context, Instance, Operands, Pipelines, Program, Tensors,
};
use crate::compiler::plan::{Plan, Port, Shard};
use crate::dtype::TensorInfo;
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::limits::Limits;
use crate::options::Options;

/// Every Vulkan device, or why it cannot be used.
pub(super) fn adapters() -> Result<Vec<Result<Adapter>>> {
    Adapter::list(&Instance::new()?)
}

pub(super) fn adapter(index: usize) -> Result<Adapter> {
    let adapters = adapters()?;
    let count = adapters.len();
    adapters.into_iter().nth(index).unwrap_or_else(|| {
        let id = DeviceId::Vulkan(index);
        Err(Error::Invalid(format!("there is no {id}: the number of Vulkan devices is {count}")))
    })
}

/// The GPUs that may be used without being named, the best first, and why others may not.
pub(super) fn candidates() -> (Vec<Adapter>, Vec<String>) {
    let (mut usable, mut reasons) = (Vec::new(), Vec::new());
    for adapter in adapters().unwrap_or_else(|error| vec![Err(error)]) {
        match adapter {
            Ok(adapter) => usable.push(adapter),
            Err(error) => reasons.push(error.to_string()),
        }
    }
    let infos: Vec<_> = usable.iter().map(info).collect();
    let best = vulkan::by_preference(usable, Adapter::candidate);
    for DeviceInfo { id, name, kind, .. } in infos {
        if !best.iter().any(|adapter| DeviceId::Vulkan(adapter.index) == id) {
            reasons.push(format!("{id}, {name}, is a {kind} and is used only when named"));
        }
    }
    (best, reasons)
}

pub(super) fn info(adapter: &Adapter) -> DeviceInfo {
    DeviceInfo {
        id: DeviceId::Vulkan(adapter.index),
        name: adapter.name.clone(),
        kind: adapter.kind,
        driver: adapter.driver.clone(),
        pci_address: adapter.pci_address.clone(),
        limits: adapter.limits.clone(),
    }
}

pub(super) struct Gpu {
    pub context: Arc<Context>,
    pub pipelines: Pipelines,
}

impl Gpu {
    pub fn new(context: Arc<Context>, cache_folder: Option<&Path>) -> Result<Self> {
        Ok(Self { pipelines: Pipelines::new(&context, cache_folder)?, context })
    }
}

impl Backend for Gpu {
    fn footprint(&self, info: &TensorInfo) -> u64 {
        vulkan::footprint(info)
    }

    fn free_memory(&self, limits: &Limits) -> u64 {
        self.context.free_memory(limits)
    }

    fn pipelines_built(&self) -> usize {
        self.pipelines.built()
    }

    fn load(
        &self,
        tensors: &[TensorInfo],
        from: WeightSource,
        limits: &Limits,
    ) -> Result<WeightMemory> {
        let mut weights = Tensors::allocate(&self.context, "the weights", tensors, limits)?;
        let data =
            tensors.iter().enumerate().map(|(at, info)| Ok((at, from.data(at, &info.name)?)));
        weights.has_large_scales = weights
            .write_releasing(data.collect::<Result<Vec<_>>>()?, &|bytes| from.release(bytes))?;
        Ok(Arc::new(weights))
    }

    fn state(&self, tensors: &[TensorInfo], limits: &Limits) -> Result<Arc<dyn StateMemory>> {
        let tensors = Tensors::allocate(&self.context, "the state", tensors, limits)?;
        tensors.zero()?;
        Ok(Arc::new(GpuState::new(tensors)))
    }

    fn prepare(&self, graph: &Graph, limits: &Limits, options: &Options) -> Result<()> {
        self.pipelines.prepare(&Plan::new(graph, limits, options)?, limits)
    }

    fn compile(&self, job: &Job) -> Result<Box<dyn Executable>> {
        let has_large_scales = (job.weights.keys())
            .any(|name| job.weight::<Tensors>(name).is_ok_and(|(set, _)| set.has_large_scales));
        let options = Options { has_large_scales, ..job.options.clone() };
        let plan = Plan::new(job.graph, job.limits, &options)?;
        let state = job.state::<GpuState>()?;
        let weight = |shard: &Shard| {
            job.weight::<Tensors>(&shard.info.name).and_then(|(set, at)| set.region(at, shard))
        };
        let tensor =
            |shard: &Shard| state.tensors.region(job.state_position(&shard.info.name)?, shard);
        let operands = Operands {
            weights: plan.weights.iter().map(weight).collect::<Result<_>>()?,
            state: plan.state.iter().map(tensor).collect::<Result<_>>()?,
            arena: &state.arena,
            shares_ports: options.is_stage,
        };
        Ok(Box::new(GpuProgram {
            inputs: find_ports(job.inputs, &plan.inputs)?,
            outputs: find_ports(job.outputs, &plan.outputs)?,
            program: Program::new(&self.context, &self.pipelines, plan, operands, job.limits)?,
            arena: state.arena.clone(),
        }))
    }
}

/// The position among `ports` of each of `tensors`.
fn find_ports(tensors: &[TensorInfo], ports: &[Port]) -> Result<Vec<usize>> {
    let positions: HashMap<_, _> = ports.iter().map(|port| &port.info).zip(0..).collect();
    let find =
        |info: &TensorInfo| positions.get(info).copied().ok_or_else(|| unresolved(&info.name));
    tensors.iter().map(find).collect()
}

pub(super) struct GpuState {
    tensors: Tensors,
    pub arena: Arc<Arena>,
}

impl GpuState {
    pub fn new(tensors: Tensors) -> Self {
        Self::beside(tensors, Arc::default())
    }

    pub fn beside(tensors: Tensors, arena: Arc<Arena>) -> Self {
        Self { tensors, arena }
    }
}

impl StateMemory for GpuState {
    fn zero(&self) -> Result<()> {
        self.tensors.zero()
    }

    fn write(&self, tensor: usize, bytes: &[u8]) -> Result<()> {
        self.tensors.write([(tensor, bytes)])
    }

    fn read(&self, tensor: usize, bytes: &mut [u8]) -> Result<()> {
        self.tensors.read(tensor, bytes)
    }

    fn resize(&mut self, tensor: usize, infos: [&TensorInfo; 2], limits: &Limits) -> Result<()> {
        self.tensors.resize(tensor, infos, limits)
    }
}

struct GpuProgram {
    program: Program,
    arena: Arc<Arena>,
    /// Positions among the plan's ports.
    inputs: Vec<usize>,
    outputs: Vec<usize>,
}

impl Executable for GpuProgram {
    fn set(&mut self, input: usize, bytes: &[u8]) -> Result<()> {
        self.program.set(self.inputs[input], bytes)
    }

    fn submit(&mut self, run: Run) -> Result<()> {
        let _turn = self.arena.turn();
        match run {
            Run::Whole => self.program.submit(None),
            Run::Until(cancel) => self.program.submit(Some(cancel)),
            Run::Timed => self.program.submit_timed(),
            // SAFETY: the promise that comes with `Run::Between`.
            Run::Between(semaphores) => unsafe { self.program.submit_between(semaphores) },
        }
    }

    fn wait(&mut self) -> Result<()> {
        self.program.wait()
    }

    fn get(&mut self, output: usize, bytes: &mut [u8]) -> Result<()> {
        self.program.get(self.outputs[output], bytes)
    }

    fn view(&mut self, output: usize) -> Result<Option<&[u8]>> {
        self.program.view(self.outputs[output])
    }

    fn plan(&self) -> Option<&Plan> {
        Some(self.program.plan())
    }

    fn segment_times(&self) -> &[Duration] {
        &self.program.times.submissions
    }

    fn prepare_profile(&mut self) -> Result<()> {
        self.program.prepare_timed()
    }

    fn profile(&self) -> Profile {
        let plan = self.program.plan();
        let dispatches = plan.dispatches.iter().zip(self.program.times.dispatches());
        let dispatches = dispatches.map(|(dispatch, time)| DispatchTime {
            label: dispatch.label.to_string(),
            kernel: plan.modules[plan.pipelines[dispatch.pipeline].module].name.to_owned(),
            start: time.start,
            duration: time.end.saturating_sub(time.start),
            flops: dispatch.cost.flops,
            bytes: dispatch.distinct_bytes(),
        });
        Profile { dispatches: dispatches.collect() }
    }
}
