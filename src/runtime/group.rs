//! Several devices as one, for a graph that is larger than any of them.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::backend::{
    Backend, Executable, Job, Run, StateMemory, WeightMemory, WeightSource, unresolved,
};
use super::catalog::Catalog;
use super::device::{Device, Opened};
use super::info::{DeviceId, DeviceInfo};
use super::program::Program;
use super::state::State;
use super::weights::Weights;
use crate::backend::memory_budget::size;
use crate::compiler::passes::partition::{Homes, Stage, bundles, partition, port_name};
use crate::compiler::passes::simplify;
use crate::dtype::TensorInfo;
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::graph::ir::Ir;
use crate::graph::prim::Leaf;
use crate::limits::Limits;
use crate::options::Options;

#[derive(Clone)]
pub(super) struct Group {
    members: Vec<Device>,
    /// `None` until it is placed.
    placement: Option<Placement>,
}

#[derive(Clone)]
struct Placement {
    homes: Homes,
    /// What each member holds.
    bytes: Vec<u64>,
}

impl Device {
    /// Joins devices into one, which [`placed_for`](Self::placed_for) spreads a graph over. Each
    /// member keeps its own limits. A group of one is that device.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if there are no members.
    pub fn group(members: &[Device]) -> Result<Self> {
        match members {
            [] => Err(Error::Invalid("a group needs at least one device".to_owned())),
            [only] => Ok(only.clone()),
            _ => Ok(Group { members: members.to_vec(), placement: None }.into_device()),
        }
    }

    /// Decides which member of a group holds each of `graph`'s weights and state tensors. They
    /// fill the members in order, as the graph first uses them, and leave `reserve` bytes on each
    /// for intermediate results.
    ///
    /// Load weights and state on the device that is returned. Any graph that is compiled on it
    /// runs in stages where its tensors are, and hands values on through the host. Tensors that
    /// `graph` does not name go to the first member.
    ///
    /// Any other device, and a group that is placed already, is returned as it is.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if the tensors do not fit, and the graph's own error if it has one.
    pub fn placed_for(&self, graph: &Graph, reserve: u64) -> Result<Self> {
        let Some(Group { members, placement: None }) = self.backend_as() else {
            return Ok(self.clone());
        };
        let mut free: Vec<u64> =
            members.iter().map(|member| member.free_memory().saturating_sub(reserve)).collect();
        let mut placement = Placement { homes: Homes::new(), bytes: vec![0; members.len()] };
        let mut owner = 0;
        for bundle in bundles(&simplify(graph.to_ir()?)) {
            let need = |owner: usize| {
                bundle.iter().map(|(_, info)| members[owner].footprint(info)).sum::<u64>()
            };
            let taken = |owner: usize| {
                let is_paged =
                    |op| matches!(op, &Leaf::Weight(_)) && members[owner].pages_weights();
                let allocated = bundle.iter().filter(|(op, _)| !is_paged(op));
                allocated.map(|(_, info)| members[owner].footprint(info)).sum::<u64>()
            };
            let has_room = |&owner: &usize| taken(owner) <= free[owner];
            owner = (owner..members.len()).find(has_room).ok_or_else(|| {
                let (name, full) = (&bundle[0].1.name, size(placement.bytes.iter().sum()));
                Error::OutOfMemory(format!(
                    "{} is full with {full}, before {name:?} has a place",
                    self.info().name
                ))
            })?;
            free[owner] -= taken(owner);
            placement.bytes[owner] += need(owner);
            placement.homes.extend(bundle.iter().map(|(op, _)| (op.clone(), owner)));
        }
        let group = Group { members: members.clone(), placement: Some(placement) };
        Ok(group.into_device().with_options(self.options().clone()))
    }

    /// For a placed group, each member with the bytes of weights and state that it got.
    pub fn shares(&self) -> Vec<(&Device, u64)> {
        match self.backend_as() {
            Some(Group { members, placement: Some(placement) }) => {
                members.iter().zip(placement.bytes.iter().copied()).collect()
            }
            _ => Vec::new(),
        }
    }
}

impl Group {
    fn into_device(self) -> Device {
        let names: Vec<String> =
            self.members.iter().map(|member| member.info().id.to_string()).collect();
        let first = &self.members[0];
        let info =
            DeviceInfo { id: DeviceId::Group, name: names.join(","), ..first.info().clone() };
        let options = first.options().clone();
        let backend = Box::new(self);
        Device::new(Opened { backend, info, fallback_reason: None, cache_folder: None })
            .with_options(options)
    }

    fn owner(&self, leaf: &Leaf) -> usize {
        self.placement
            .as_ref()
            .and_then(|placement| placement.homes.get(leaf))
            .copied()
            .unwrap_or(0)
    }

    fn stages(&self, graph: &Graph) -> Result<(Ir, Vec<Stage>, Vec<usize>)> {
        let ir = simplify(graph.to_ir()?);
        let unplaced = Homes::new();
        let (stages, output_stages) =
            partition(&ir, self.placement.as_ref().map_or(&unplaced, |placed| &placed.homes))?;
        Ok((ir, stages, output_stages))
    }

    /// A member with the group's options, but its own tuning.
    fn member(&self, index: usize, options: &Options) -> Device {
        let member = &self.members[index];
        member.with_options(Options { tuning: member.options().tuning.clone(), ..options.clone() })
    }
}

impl Backend for Group {
    fn footprint(&self, info: &TensorInfo) -> u64 {
        self.members.iter().map(|member| member.footprint(info)).max().unwrap_or(0)
    }

    fn free_memory(&self, _: &Limits) -> u64 {
        self.members.iter().map(Device::free_memory).fold(0, u64::saturating_add)
    }

    fn pipelines_built(&self) -> usize {
        self.members.iter().map(Device::pipelines_built).sum()
    }

    fn pages_weights(&self, _: &Limits) -> bool {
        self.members.iter().any(Device::pages_weights)
    }

    fn load(&self, tensors: &[TensorInfo], from: WeightSource, _: &Limits) -> Result<WeightMemory> {
        let load = |(index, member): (usize, &Device)| {
            let is_here = |(_, info): &(usize, &TensorInfo)| {
                self.owner(&Leaf::Weight(info.name.as_str().into())) == index
            };
            let own: Vec<(usize, &TensorInfo)> =
                tensors.iter().enumerate().filter(is_here).collect();
            let source = match &from {
                WeightSource::Gguf(file) => WeightSource::Gguf(file.clone()),
                WeightSource::Safetensors(files) => WeightSource::Safetensors(files.clone()),
                WeightSource::Slices(_) => WeightSource::Slices(
                    own.iter()
                        .map(|(at, info)| Ok(from.data(*at, &info.name)?.into()))
                        .collect::<Result<_>>()?,
                ),
            };
            member.load(
                Catalog::new("weight", own.into_iter().map(|(_, info)| info.clone()).collect())?,
                source,
            )
        };
        Ok(Arc::new(self.members.iter().enumerate().map(load).collect::<Result<Vec<Weights>>>()?))
    }

    fn state(&self, tensors: &[TensorInfo], _: &Limits) -> Result<Arc<dyn StateMemory>> {
        let owner = |info: &TensorInfo| self.owner(&Leaf::State(info.name.as_str().into()));
        let part = |(index, member): (usize, &Device)| {
            member.state(
                &tensors.iter().filter(|info| owner(info) == index).cloned().collect::<Vec<_>>(),
            )
        };
        Ok(Arc::new(GroupState {
            parts: self.members.iter().enumerate().map(part).collect::<Result<_>>()?,
            tensors: tensors.iter().map(|info| (owner(info), info.name.clone())).collect(),
        }))
    }

    fn prepare(&self, graph: &Graph, _: &Limits, options: &Options) -> Result<()> {
        let (_, stages, _) = self.stages(graph)?;
        stages.into_iter().try_for_each(|stage| {
            self.member(stage.device, options).prepare(&Graph::from_ir(stage.ir))
        })
    }

    fn compile(&self, job: &Job) -> Result<Box<dyn Executable>> {
        let mut sets: Vec<Arc<Vec<Weights>>> = Vec::new();
        for name in job.weights.keys() {
            let (set, _) = job.weight(name)?;
            if !sets.iter().any(|known| Arc::ptr_eq(known, &set)) {
                sets.push(set);
            }
        }
        let state = job.state::<GroupState>()?;
        let (ir, stages, output_stages) = self.stages(job.graph)?;
        let mut staged = StagedProgram {
            inputs: job.inputs.iter().map(|info| info.name.clone()).collect(),
            outputs: output_stages
                .into_iter()
                .zip(&ir.outputs)
                .map(|(stage, (_, value))| (stage, port_name(*value)))
                .collect(),
            stages: Vec::new(),
            handoff: Vec::new(),
        };
        for stage in stages {
            let weights: Vec<&Weights> = sets.iter().map(|set| &set[stage.device]).collect();
            let member = self.member(stage.device, job.options);
            let program = member.compile_with(
                &Graph::from_ir(stage.ir),
                &weights,
                &state.parts[stage.device],
            )?;
            let receives = stage.receives.into_iter().map(|(from, value)| (from, port_name(value)));
            staged.stages.push((program, receives.collect()));
        }
        Ok(Box::new(staged))
    }
}

struct GroupState {
    /// One for each member.
    parts: Vec<State>,
    /// Each tensor's member and name.
    tensors: Vec<(usize, String)>,
}

impl StateMemory for GroupState {
    fn zero(&self) -> Result<()> {
        self.parts.iter().try_for_each(State::reset)
    }

    fn write(&self, tensor: usize, bytes: &[u8]) -> Result<()> {
        let (owner, name) = &self.tensors[tensor];
        self.parts[*owner].set_bytes(name, bytes)
    }

    fn read(&self, tensor: usize, bytes: &mut [u8]) -> Result<()> {
        let (owner, name) = &self.tensors[tensor];
        bytes.copy_from_slice(&self.parts[*owner].get_bytes(name)?);
        Ok(())
    }

    fn resize(&mut self, tensor: usize, [_, new]: [&TensorInfo; 2], _: &Limits) -> Result<()> {
        self.parts[self.tensors[tensor].0].resize(&new.name, new.shape[0])
    }
}

/// A stage's number, and the name of one of its outputs.
type StageOutput = (usize, String);

/// Runs the stages one after another.
struct StagedProgram {
    inputs: Vec<String>,
    outputs: Vec<StageOutput>,
    /// Each with the outputs of earlier stages that are its inputs.
    stages: Vec<(Program, Vec<StageOutput>)>,
    /// Holds a value on its way from one stage to another.
    handoff: Vec<u8>,
}

impl Executable for StagedProgram {
    fn set(&mut self, input: usize, bytes: &[u8]) -> Result<()> {
        let name = &self.inputs[input];
        let programs = self.stages.iter_mut().map(|(program, _)| program);
        let mut readers =
            programs.filter(|program| program.inputs().iter().any(|info| info.name == *name));
        readers.try_for_each(|program| program.set_bytes(name, bytes))
    }

    fn submit(&mut self, run: Run) -> Result<()> {
        for index in 0..self.stages.len() {
            if matches!(run, Run::Until(is_cancelled) if is_cancelled.swap(false, Ordering::Relaxed))
            {
                return Err(Error::Cancelled);
            }
            let (earlier, later) = self.stages.split_at_mut(index);
            let (program, receives) = &mut later[0];
            for (from, name) in receives.iter() {
                let info = program
                    .inputs()
                    .iter()
                    .find(|info| info.name == *name)
                    .ok_or_else(|| unresolved(name))?;
                self.handoff.resize(info.bytes(), 0);
                earlier[*from].0.get_bytes_into(name, &mut self.handoff)?;
                program.set_bytes(name, &self.handoff)?;
            }
            program.start(run)?;
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        self.stages.iter_mut().try_for_each(|(program, _)| program.wait())
    }

    fn get(&mut self, output: usize, bytes: &mut [u8]) -> Result<()> {
        let (stage, name) = &self.outputs[output];
        self.stages[*stage].0.get_bytes_into(name, bytes)
    }
}
