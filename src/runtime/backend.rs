//! What the runtime asks of a back end. Arguments are checked before they get here, tensors are
//! known by their positions, and all bytes are in GGUF's layout.

use std::any::Any;
use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use super::profile::Profile;
use crate::backend::vulkan::Semaphores;
use crate::compiler::plan::Plan;
use crate::dtype::TensorInfo;
use crate::error::{Error, Result};
use crate::formats::Safetensors;
use crate::formats::gguf::Gguf;
use crate::graph::Graph;
use crate::limits::Limits;
use crate::options::Options;

/// A set of weights, as its back end's own type.
pub(super) type WeightMemory = Arc<dyn Any + Send + Sync>;

pub(super) trait Backend: Any + Send + Sync {
    fn footprint(&self, info: &TensorInfo) -> u64;
    fn free_memory(&self, limits: &Limits) -> u64;
    /// Whether weights from a file take none of the free memory.
    fn pages_weights(&self, _: &Limits) -> bool {
        false
    }
    fn pipelines_built(&self) -> usize {
        0
    }
    fn load(
        &self,
        tensors: &[TensorInfo],
        from: WeightSource,
        limits: &Limits,
    ) -> Result<WeightMemory>;
    fn state(&self, tensors: &[TensorInfo], limits: &Limits) -> Result<Arc<dyn StateMemory>>;
    /// Does the part of `compile` that needs no tensors, and keeps the result for it.
    fn prepare(&self, graph: &Graph, limits: &Limits, options: &Options) -> Result<()>;
    fn compile(&self, job: &Job) -> Result<Box<dyn Executable>>;
}

/// Each call takes effect after the runs that were submitted before it.
pub(super) trait StateMemory: Any + Send + Sync {
    fn zero(&self) -> Result<()>;
    fn write(&self, tensor: usize, bytes: &[u8]) -> Result<()>;
    fn read(&self, tensor: usize, bytes: &mut [u8]) -> Result<()>;
    /// Takes the tensor as it is and as it is to be. They differ only in their first extent.
    fn resize(&mut self, tensor: usize, infos: [&TensorInfo; 2], limits: &Limits) -> Result<()>;
}

/// After `submit`, the next call is `wait`.
pub(super) trait Executable: Send {
    fn set(&mut self, input: usize, bytes: &[u8]) -> Result<()>;
    fn submit(&mut self, run: Run) -> Result<()>;
    fn wait(&mut self) -> Result<()>;
    fn get(&mut self, output: usize, bytes: &mut [u8]) -> Result<()>;
    /// The same bytes where they lie, if the host can read them there.
    fn view(&mut self, _output: usize) -> Result<Option<&[u8]>> {
        Ok(None)
    }
    fn plan(&self) -> Option<&Plan> {
        None
    }
    fn segment_times(&self) -> &[Duration] {
        &[]
    }
    /// Prepares for `Run::Timed`, or says why there can be none.
    fn prepare_profile(&mut self) -> Result<()> {
        Err(Error::Unsupported(
            "only a Vulkan device can be profiled, not the CPU or a group".to_owned(),
        ))
    }
    /// The times of the latest `Run::Timed`.
    fn profile(&self) -> Profile {
        Profile::default()
    }
}

/// How a run is submitted.
#[derive(Clone, Copy)]
pub(super) enum Run<'a> {
    /// All at once.
    Whole,
    /// Just ahead of the device, until the flag is set. A run that stops clears it.
    Until(&'a AtomicBool),
    Timed,
    /// All at once, between semaphores that the caller of `Program::submit_between` vouched for.
    Between(Semaphores<'a>),
}

/// A graph to compile, with the places of its weights and state.
pub(super) struct Job<'a> {
    pub graph: &'a Graph,
    pub limits: &'a Limits,
    pub options: &'a Options,
    pub inputs: &'a [TensorInfo],
    pub outputs: &'a [TensorInfo],
    /// Each weight's set, and its position there.
    pub weights: HashMap<&'a str, (&'a WeightMemory, usize)>,
    pub state: &'a Arc<dyn StateMemory>,
    pub state_positions: HashMap<&'a str, usize>,
}

impl Job<'_> {
    /// A weight's set as its back end's own type, and its position there.
    pub fn weight<T: Any + Send + Sync>(&self, name: &str) -> Result<(Arc<T>, usize)> {
        let (set, position) = self.weights.get(name).ok_or_else(|| unresolved(name))?;
        Ok((Arc::clone(set).downcast().map_err(|_| unresolved(name))?, *position))
    }

    pub fn state<T: StateMemory>(&self) -> Result<Arc<T>> {
        let state: Arc<dyn Any + Send + Sync> = self.state.clone();
        state.downcast().map_err(|_| unresolved("the state"))
    }

    pub fn state_position(&self, name: &str) -> Result<usize> {
        self.state_positions.get(name).copied().ok_or_else(|| unresolved(name))
    }
}

pub(super) fn unresolved(name: &str) -> Error {
    Error::Internal(format!("the back end cannot find {name:?}"))
}

/// Where the bytes of weights come from.
pub(super) enum WeightSource<'a> {
    Gguf(Gguf),
    Safetensors(Safetensors),
    Slices(Vec<Cow<'a, [u8]>>),
}

impl WeightSource<'_> {
    /// The bytes of the tensor that has this position and name.
    pub fn data(&self, position: usize, name: &str) -> Result<&[u8]> {
        match self {
            Self::Gguf(file) => file.data(name),
            Self::Safetensors(files) => files.data(name),
            Self::Slices(slices) => Ok(&slices[position]),
        }
    }

    /// Releases the resident pages of a part of what `data` gave, if it lies in a mapped file.
    pub fn release(&self, bytes: &[u8]) {
        match self {
            Self::Gguf(file) => file.release(bytes),
            Self::Safetensors(files) => files.release(bytes),
            Self::Slices(_) => {}
        }
    }

    /// Copies slices. Files stay mapped.
    pub fn into_owned(self) -> WeightSource<'static> {
        match self {
            Self::Gguf(file) => WeightSource::Gguf(file),
            Self::Safetensors(files) => WeightSource::Safetensors(files),
            Self::Slices(slices) => WeightSource::Slices(
                slices.into_iter().map(|bytes| bytes.into_owned().into()).collect(),
            ),
        }
    }
}
