//! Several devices as one, for a graph that is larger than any of them.

mod placement;
mod staged;
mod streaming;

use std::sync::Arc;

use super::backend::{Backend, Executable, Job, StateMemory, WeightMemory, WeightSource};
use super::catalog::Catalog;
use super::cpu::HostWeight;
use super::device::{Device, Opened};
use super::info::{DeviceId, DeviceInfo};
use super::state::State;
use super::weights::Weights;
use crate::compiler::passes::partition::{
    Stage, partition, port_name, sparse_weights, weight_leaf,
};
use crate::compiler::passes::simplify;
use crate::dtype::TensorInfo;
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::graph::ir::Ir;
use crate::graph::prim::Leaf;
use crate::limits::Limits;
use crate::options::Options;
use placement::Placement;
use staged::StagedProgram;
use streaming::{Upload, is_faster_streamed, read_from_slots};

#[derive(Clone)]
pub(super) struct Group {
    members: Vec<Device>,
    /// `None` until it is placed.
    placement: Option<Placement>,
}

/// A graph in stages.
struct Staging {
    ir: Ir,
    /// Each with the names of the weights that it streams, and of their slots.
    stages: Vec<(Stage, Vec<[String; 2]>)>,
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
    /// for intermediate results. If the last member is the CPU and the others cannot hold
    /// everything, it first gets tables of embeddings and then experts, of which a run reads little.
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
        let placement =
            Placement::new(&self.info().name, members, &simplify(graph.to_ir()?), reserve)?;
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

    /// For a placed group, the number of layers whose experts were left on the CPU.
    pub fn offloaded_layers(&self) -> usize {
        let group = self.backend_as::<Group>();
        group.and_then(|group| group.placement.as_ref()).map_or(0, |placed| placed.offloaded)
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

    fn stages(&self, graph: &Graph) -> Result<Staging> {
        let ir = simplify(graph.to_ir()?);
        let Placement { mut homes, slots, .. } = self.placement.clone().unwrap_or_default();
        let (count, mut streamed) = (self.members.len(), sparse_weights(&ir));
        streamed.retain(|set| {
            let is_on_host =
                set.weights.iter().all(|info| self.owner(&weight_leaf(info)) == count - 1);
            is_on_host && slots.take(&set.weights) && is_faster_streamed(set)
        });
        // Each set counts as a further member, so that it gets stages of its own.
        for (member, set) in (count..).zip(&streamed) {
            homes.extend(set.weights.iter().map(|info| (weight_leaf(info), member)));
        }
        let stages = partition(&ir, &homes)?.into_iter().map(|mut stage| {
            let Some(set) = stage.device.checked_sub(count) else { return (stage, Vec::new()) };
            let names = read_from_slots(&mut stage.ir, &streamed[set].weights);
            stage.device = 0;
            (stage, names)
        });
        Ok(Staging { stages: stages.collect(), ir })
    }

    /// A member with the group's options, but its own tuning.
    fn member(&self, index: usize, options: &Options) -> Device {
        let member = &self.members[index];
        let tuning = member.options().tuning.clone();
        member.with_options(Options { tuning, is_stage: true, ..options.clone() })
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
            let is_here =
                |(_, info): &(usize, &TensorInfo)| self.owner(&weight_leaf(info)) == index;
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
        self.stages(graph)?.stages.into_iter().try_for_each(|(stage, _)| {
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
        let Staging { ir, stages } = self.stages(job.graph)?;
        let mut programs = Vec::new();
        let weights_on = |member: usize| Vec::from_iter(sets.iter().map(|set| &set[member]));
        for (stage, streamed) in stages {
            let (member, mut state) =
                (self.member(stage.device, job.options), state.parts[stage.device].clone());
            let mut upload = None;
            if let Some(Placement { slots, .. }) =
                self.placement.as_ref().filter(|_| !streamed.is_empty())
            {
                let on_host = weights_on(self.members.len() - 1);
                let find =
                    |[name, slot]: [String; 2]| Ok((HostWeight::find(&on_host, &name)?, slot));
                let weights = streamed.into_iter().map(find).collect::<Result<_>>()?;
                (state, upload) =
                    (slots.state(&member)?, Some(Upload { slots: slots.clone(), weights }));
            }
            let program = member.compile_with(
                &Graph::from_ir(stage.ir),
                &weights_on(stage.device),
                &state,
            )?;
            programs.push((program, upload));
        }
        let outputs = ir.outputs.iter().map(|(_, value)| port_name(*value));
        Ok(Box::new(StagedProgram::new(programs, job.inputs, outputs.collect())))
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
