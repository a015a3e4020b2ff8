//! The CPU executor as a back end.

use std::fs;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::backend::{Backend, Executable, Job, Run, Source, StateMemory, WeightMemory};
use super::info::{DeviceId, DeviceInfo, DeviceKind};
use super::profile::Profile;
use crate::cpu::CpuProgram;
use crate::dtype::TensorInfo;
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::graph::ir::Op;
use crate::ledger::{Charge, Ledger, size};
use crate::limits::Limits;
use crate::options::{Options, Precision};
use crate::passes::simplify;
use crate::plan::Plan;

pub(super) fn info() -> DeviceInfo {
    DeviceInfo {
        id: DeviceId::Cpu,
        name: format!("CPU ({} threads)", rayon::current_num_threads()),
        kind: DeviceKind::Cpu,
        driver: format!("vkgraph {}", env!("CARGO_PKG_VERSION")),
        limits: Limits { memory_bytes: host_memory().unwrap_or(u64::MAX), ..Limits::default() },
    }
}

/// Known only where there is a `/proc`. Elsewhere, the allocator's refusal is the limit.
fn host_memory() -> Option<u64> {
    let report = fs::read_to_string("/proc/meminfo").ok()?;
    let total = report.lines().find_map(|line| line.strip_prefix("MemTotal:"))?;
    total.trim().strip_suffix(" kB")?.parse::<u64>().ok()?.checked_mul(1024)
}

#[derive(Default)]
pub(super) struct Cpu {
    ledger: Ledger,
}

impl Cpu {
    fn charge(&self, purpose: &str, tensors: &[TensorInfo], limits: &Limits) -> Result<Charge> {
        let bytes = tensors.iter().map(|info| self.footprint(info)).fold(0, u64::saturating_add);
        self.ledger.charge(purpose, bytes, limits.memory_bytes)
    }
}

impl Backend for Cpu {
    fn footprint(&self, info: &TensorInfo) -> u64 {
        info.bytes() as u64
    }

    fn free_memory(&self, limits: &Limits) -> u64 {
        limits.memory_bytes.saturating_sub(self.ledger.used())
    }

    fn load(&self, tensors: &[TensorInfo], from: Source, limits: &Limits) -> Result<WeightMemory> {
        let _charge = self.charge("the weights", tensors, limits)?;
        Ok(Arc::new(HostWeights { source: from.into_owned(), _charge }))
    }

    fn state(&self, tensors: &[TensorInfo], limits: &Limits) -> Result<Arc<dyn StateMemory>> {
        let _charge = self.charge("the state", tensors, limits)?;
        Ok(Arc::new(HostState { tensors: Mutex::new(zeroed(tensors)?), _charge }))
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
        for node in &ir.nodes {
            match &node.op {
                Op::Weight(name) => {
                    let (set, position) = job.weight(name)?;
                    weights.push(HostWeight { set, position, name: name.clone() });
                }
                Op::State(name) => state_positions.push(job.state_position(name)?),
                _ => {}
            }
        }
        Ok(Box::new(HostProgram {
            _charge: self.charge("the inputs", job.inputs, job.limits)?,
            inputs: zeroed(job.inputs)?,
            program: CpuProgram::new(ir, job.options.precision)?,
            weights,
            state: job.state()?,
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
    source: Source<'static>,
    _charge: Charge,
}

struct HostWeight {
    set: Arc<HostWeights>,
    position: usize,
    name: Arc<str>,
}

struct HostState {
    tensors: Mutex<Vec<Vec<u8>>>,
    _charge: Charge,
}

impl HostState {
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
}

/// Its lists are in the order of the graph's nodes.
struct HostProgram {
    program: CpuProgram,
    inputs: Vec<Vec<u8>>,
    weights: Vec<HostWeight>,
    state: Arc<HostState>,
    state_positions: Vec<usize>,
    _charge: Charge,
}

impl Executable for HostProgram {
    fn set(&mut self, input: usize, bytes: &[u8]) -> Result<()> {
        self.inputs[input].copy_from_slice(bytes);
        Ok(())
    }

    fn submit(&mut self, _: Run) -> Result<()> {
        let inputs: Vec<_> = self.inputs.iter().map(Vec::as_slice).collect();
        let weights =
            self.weights.iter().map(|each| each.set.source.data(each.position, &each.name));
        let weights = weights.collect::<Result<Vec<_>>>()?;
        let mut tensors = self.state.lock();
        let mut all: Vec<_> = tensors.iter_mut().map(Vec::as_mut_slice).collect();
        let declared = self.state_positions.iter().map(|&at| std::mem::take(&mut all[at]));
        self.program.run(&inputs, &weights, &mut declared.collect::<Vec<_>>())
    }

    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    fn get(&mut self, output: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(self.program.output(output));
        Ok(())
    }

    fn plan(&self) -> Option<&Plan> {
        None
    }

    fn prepare_profile(&mut self) -> Result<()> {
        self.profile().map(drop)
    }

    fn profile(&self) -> Result<Profile> {
        Err(Error::Unsupported("only a Vulkan device can be profiled".to_owned()))
    }
}
