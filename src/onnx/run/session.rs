//! A model on a device, with its plans for the shapes that it has met.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use super::folding::Folded;
use super::heap;
use super::stage::{HostValues, Signature, Stage};
use super::task::Remainder;
use super::trace::{Traced, Tracer};
use crate::onnx::array::{Array, Type, check_shape};
use crate::onnx::builder::{Builder, SEED, Uploaded};
use crate::onnx::file::{File, Port};
use crate::{
    DType, Device, DeviceId, Element, Error, Graph, Options, Plan, Precision, Program, Result,
    Shape, State, TensorInfo,
};

/// Each iteration of a loop whose end depends on the data is a stage.
const MAX_STAGES: usize = 2048;
/// Beyond this many, the stages that were used longest ago are dropped.
const MAX_KEPT_STAGES: usize = 256;

/// A [`Model`](crate::onnx::Model) on a device: set its inputs, [`compute`](Self::compute), and get
/// its outputs.
///
/// The first run at new shapes compiles a plan for them, and later ones reuse it.
pub struct Session {
    file: Arc<File>,
    device: Device,
    /// The CPU, on which constants are folded.
    host: Device,
    folded: Folded,
    uploaded: Uploaded,
    stages: HashMap<Signature, Vec<Stage>>,
    heap: State,
    start: Arc<Remainder>,
    inputs: Vec<Option<Array>>,
    outputs: Vec<Option<Array>>,
    seed: u64,
    runs: u64,
    stages_built: usize,
    read_backs: usize,
    /// Collects the plan of each new stage, while `plans` runs.
    plans: Option<Vec<Plan>>,
}

impl Session {
    pub(in crate::onnx) fn new(file: Arc<File>, device: &Device) -> Result<Self> {
        let exact = Options { precision: Precision::Exact, ..Options::default() };
        Ok(Self {
            device: device.clone(),
            host: Device::open(DeviceId::Cpu)?.with_options(exact),
            folded: Folded::default(),
            uploaded: Uploaded::default(),
            stages: HashMap::new(),
            heap: heap::allocate(device)?,
            start: Remainder::start(&file).into(),
            inputs: vec![None; file.inputs.len()],
            outputs: Vec::new(),
            seed: 0,
            runs: 0,
            stages_built: 0,
            read_backs: 0,
            plans: None,
            file,
        })
    }

    /// Sets an input, which keeps its value between runs. A scalar has the shape `[]`.
    ///
    /// # Errors
    /// [`Error::NotFound`] for an unknown name, and [`Error::Mismatch`] if the type or the shape is
    /// not what the file declares, or the values do not fill the shape.
    pub fn set<T: Element>(
        &mut self,
        name: &str,
        shape: impl Into<Shape>,
        values: &[T],
    ) -> Result<()> {
        self.set_bytes(&TensorInfo::new(name, T::DTYPE, shape), bytemuck::cast_slice(values))
    }

    /// Sets an input of any type from its little-endian bytes.
    ///
    /// # Errors
    /// As for [`set`](Self::set).
    pub fn set_bytes(&mut self, info: &TensorInfo, bytes: &[u8]) -> Result<()> {
        let TensorInfo { name, dtype, shape } = info;
        let at = position("input", &self.file.inputs, name)?;
        let port = &self.file.inputs[at];
        let mismatch = |message| Err(Error::Mismatch { name: name.clone(), message });
        if port.dtype != *dtype || !port.accepts(shape) {
            return mismatch(format!("the model has the input {port}, not {dtype} {shape}"));
        }
        check_shape(shape)?;
        if bytes.len() != info.bytes() {
            let count = bytes.len() / dtype.block_bytes();
            return mismatch(format!("{count} values do not fill the input {info}"));
        }
        let array = Array::new(port.kind, *dtype, shape, Bytes::copy_from_slice(bytes));
        self.inputs[at] = Some(array.narrowed());
        Ok(())
    }

    /// Seeds the random operators. Each run draws new numbers, and the same seed gives the same
    /// series of runs. A new session has the seed 0.
    pub fn seed(&mut self, seed: u64) {
        self.seed = seed;
    }

    /// Runs the model.
    ///
    /// # Errors
    /// - [`Error::NoValues`] if an input was never set.
    /// - [`Error::Invalid`] or [`Error::Unsupported`], with the node, if that cannot take its inputs.
    /// - Those of [`Device::compile`] and [`Program::compute`].
    pub fn compute(&mut self) -> Result<()> {
        self.compute_with(Program::compute)
    }

    /// Like [`compute`](Self::compute), but `run` computes each stage's program, whose inputs are
    /// set. It can call [`Program::profile`].
    ///
    /// # Errors
    /// Those of `compute` and of `run`.
    pub fn compute_with(&mut self, mut run: impl FnMut(&mut Program) -> Result<()>) -> Result<()> {
        self.outputs.clear();
        let mut host = self.host_values()?;
        self.runs += 1;
        self.drop_old_stages();
        match self.run_stages(&mut host, &mut run) {
            Ok(outputs) => self.outputs = outputs,
            Err(error) => {
                // A failed run leaves the state invalid. If this fails too, so will the next run.
                self.heap.reset().ok();
                return Err(error);
            }
        }
        Ok(())
    }

    /// Runs the model, and gives the plan of each stage for the device's limits.
    ///
    /// # Errors
    /// Those of [`compute`](Self::compute).
    pub fn plans(&mut self) -> Result<Vec<Plan>> {
        self.stages.clear();
        self.plans = Some(Vec::new());
        let outcome = self.compute();
        let plans = self.plans.take().unwrap_or_default();
        outcome.map(|()| plans)
    }

    /// The type and the shape of an output of the latest run.
    ///
    /// # Errors
    /// [`Error::NotFound`] for an unknown name, and [`Error::NoValues`] until a run has succeeded.
    pub fn output(&self, name: &str) -> Result<TensorInfo> {
        let array = self.array(name)?;
        Ok(TensorInfo::new(name, array.dtype, &array.shape))
    }

    /// The elements of an output. `T` is its own type, but `Bool` can also be read as numbers.
    ///
    /// # Errors
    /// Those of [`output`](Self::output), and [`Error::Mismatch`] for another type.
    pub fn get<T: Element>(&self, name: &str) -> Result<Vec<T>> {
        let array = self.array(name)?;
        if ![T::DTYPE, DType::Bool].contains(&array.dtype) {
            let message = format!("the output {name:?} is {}, not {}", array.dtype, T::DTYPE);
            return Err(Error::Mismatch { name: name.to_owned(), message });
        }
        array.elements()
    }

    /// The little-endian bytes of an output of any type.
    ///
    /// # Errors
    /// Those of [`output`](Self::output).
    pub fn get_bytes(&self, name: &str) -> Result<&[u8]> {
        Ok(&self.array(name)?.bytes)
    }

    /// How often the latest run waited for the device before its end, because a size or a branch
    /// depended on the data.
    pub fn read_backs(&self) -> usize {
        self.read_backs
    }

    /// How many stages have been compiled. It stays the same while shapes repeat.
    pub fn stages_built(&self) -> usize {
        self.stages_built
    }

    fn array(&self, name: &str) -> Result<&Array> {
        let at = position("output", &self.file.outputs, name)?;
        self.outputs.get(at).and_then(Option::as_ref).ok_or_else(|| Error::NoValues {
            name: name.to_owned(),
            message: format!("the output {name:?} has no value until a run succeeds"),
        })
    }

    fn host_values(&mut self) -> Result<HostValues> {
        let mut host = HostValues::new();
        for ((port, &id), array) in
            self.file.inputs.iter().zip(&self.file.main.inputs).zip(&self.inputs)
        {
            let message = || format!("the input {port} was never set");
            let unset = || Error::NoValues { name: port.name.clone(), message: message() };
            host.insert(id, array.clone().ok_or_else(unset)?);
        }
        let words = [self.seed as i64, (self.seed >> 32) as i64, 0, 0];
        host.insert(SEED, Array::from_ints(Type::I32, [4], &words));
        // A large odd step, so that the runs of neighbouring seeds do not meet.
        self.seed = self.seed.wrapping_add(0x9E37_79B9_7F4A_7C15);
        Ok(host)
    }

    fn run_stages(
        &mut self,
        host: &mut HostValues,
        run: &mut dyn FnMut(&mut Program) -> Result<()>,
    ) -> Result<Vec<Option<Array>>> {
        let (mut remainder, mut earlier) = (self.start.clone(), None);
        let (mut outputs, mut programs) = (vec![None; self.file.outputs.len()], 0_usize);
        for _ in 0..MAX_STAGES {
            let signature = Signature::new(earlier, &remainder, host);
            let kept = self
                .stages
                .get(&signature)
                .and_then(|all| all.iter().position(|it| it.suits(host)));
            let new = kept.is_none().then(|| self.build(&remainder, host)).transpose()?;
            let stages = self.stages.entry(signature).or_default();
            let at = kept.unwrap_or(stages.len());
            stages.extend(new);

            let stage = &mut stages[at];
            stage.last_run = self.runs;
            stage.run(host, &mut outputs, run)?;
            programs += usize::from(stage.program.is_some());
            (remainder, earlier) = (stage.remainder.clone(), Some(stage.number));
            if remainder.tasks.is_empty() {
                self.read_backs = programs.saturating_sub(1);
                return self.file.outputs.iter().zip(outputs).map(as_declared).collect();
            }
        }
        Err(Error::Invalid(format!("the run waits for the device more than {MAX_STAGES} times")))
    }

    fn build(&mut self, start: &Remainder, host: &HostValues) -> Result<Stage> {
        let (g, lengths) = (Graph::new(), heap::lengths(&self.heap));
        let builder = Builder::new(&g, [&self.host, &self.device], &self.uploaded);
        let Traced { needs, routine, has_program, heap, remainder } =
            Tracer::new(&self.file, builder, &mut self.folded, lengths).trace(start, host)?;
        if heap != lengths {
            self.stages.clear();
            heap::grow(&mut self.heap, heap)?;
            return self.build(start, host);
        }

        let mut program = None;
        if has_program {
            if let Some(plans) = &mut self.plans {
                plans.push(Plan::new(&g, self.device.limits(), self.device.options())?);
            }
            let own = needs.upload(&self.device, &mut self.uploaded)?;
            let weights = Vec::from_iter(self.uploaded.sets.iter().chain([&own]));
            program = Some(self.device.compile_with(&g, &weights, &self.heap)?);
        }
        self.stages_built += 1;
        let feeds = needs.feeds.iter().map(|&id| (id, None)).collect();
        let (number, remainder) = (self.stages_built, remainder.into());
        Ok(Stage { number, routine, program, feeds, remainder, last_run: self.runs })
    }

    /// A stage was used at least as lately as those that follow it, so it is dropped after them.
    fn drop_old_stages(&mut self) {
        let mut runs = Vec::from_iter(self.stages.values().flatten().map(|stage| stage.last_run));
        let Some(excess) = runs.len().checked_sub(MAX_KEPT_STAGES) else { return };
        let oldest_kept = *runs.select_nth_unstable(excess).1;
        self.stages.retain(|_, stages| {
            stages.retain(|stage| stage.last_run >= oldest_kept);
            !stages.is_empty()
        });
    }
}

fn position(kind: &'static str, ports: &[Port], name: &str) -> Result<usize> {
    let names = ports.iter().map(|port| &*port.name);
    names.clone().position(|own| own == name).ok_or_else(|| Error::not_found(kind, name, names))
}

/// An output in the type of its port.
fn as_declared((port, array): (&Port, Option<Array>)) -> Result<Option<Array>> {
    match array {
        Some(array) if array.kind == port.kind => Ok(Some(array.cast(port.kind))),
        Some(Array { kind, .. }) => Err(Error::Invalid(format!(
            "the model declares the output {port}, but makes it {kind:?}"
        ))),
        None => Err(Error::Internal(format!("the output {port} was not computed"))),
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("path", &self.file.paths[0]).finish_non_exhaustive()
    }
}
