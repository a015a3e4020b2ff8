//! A compiled graph.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::backend::{Executable, Job, Run};
use super::catalog::Catalog;
use super::device::Device;
use super::profile::Profile;
use super::signature::Signature;
use super::state::{State, Usage};
use super::weights::Weights;
use crate::compiler::plan::Plan;
use crate::dtype::{DType, Element, TensorInfo, read_elements};
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::graph::ir::IndexCheck;

/// A graph that is ready to run: set its inputs, [`compute`](Self::compute), and get its outputs.
///
/// It keeps its device, weights and state alive. Dropping it waits for a run in flight.
pub struct Program {
    executable: Box<dyn Executable>,
    inputs: Catalog,
    outputs: Catalog,
    statuses: Vec<InputStatus>,
    checks: Vec<IndexCheck>,
    /// The size of each output that the checks read. They follow the user's.
    checked_outputs: Vec<usize>,
    state: State,
    usage: Usage,
    progress: Progress,
    canceller: Canceller,
}

#[derive(Clone)]
enum InputStatus {
    Unset,
    Set,
    /// The number of a check that the input fails, and the index that it fails with.
    BadIndex(usize, i64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Progress {
    NoOutputs,
    InFlight,
    Done,
}

/// Stops a [`Program`] from another thread.
#[derive(Clone, Debug)]
pub struct Canceller(Arc<AtomicBool>);

impl Canceller {
    /// Makes the running [`Program::compute`], or else the next one, return [`Error::Cancelled`].
    /// A Vulkan device stops between segments; the CPU finishes a run that it has begun.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Device {
    /// Compiles a graph, with a new [`State`] for the state tensors that it declares.
    ///
    /// ```
    /// use vkgraph::{DType, Device, Graph, TensorInfo};
    ///
    /// let device = Device::best()?;
    /// let info = TensorInfo::new("w", DType::F32, [1, 2]);
    /// let weights = device.load_slices([(info, &DType::F32.encode(&[3.0, 4.0])?[..])])?;
    ///
    /// let graph = Graph::new();
    /// let x = graph.input("x", DType::F32, [2]);
    /// graph.output("y", x.linear(graph.weight(weights.info("w")?)));
    /// let mut program = device.compile(&graph, &weights)?;
    /// program.set("x", &[1.0_f32, 2.0])?;
    /// program.compute()?;
    /// assert_eq!(program.get::<f32>("y")?, [11.0]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// - [`Error::Graph`] for the first mistake in building the graph.
    /// - [`Error::NotFound`] or [`Error::Mismatch`] if `weights` lacks a weight that the graph
    ///   declares, or has it with another type or shape.
    /// - [`Error::Invalid`] if the weights are on another device.
    /// - [`Error::Unsupported`] if an op cannot be divided to fit the device's limits.
    /// - [`Error::OutOfMemory`] if the state or the program's buffers do not fit.
    pub fn compile(&self, graph: &Graph, weights: &Weights) -> Result<Program> {
        let signature = Signature::of(graph)?;
        let state = self.state(&signature.state)?;
        self.link(graph, signature, &[weights], &state)
    }

    /// Compiles a graph that finds its weights in several sets, and its state tensors in `state`.
    ///
    /// ```
    /// use vkgraph::{DType, Device, Graph, TensorInfo};
    ///
    /// let device = Device::best()?;
    /// let state = device.state(&[TensorInfo::new("total", DType::F32, [1])])?;
    /// for step in [2.0, 5.0] {
    ///     let graph = Graph::new();
    ///     let total = graph.state("total", DType::F32, [1]);
    ///     total.assign(total + step);
    ///     device.compile_with(&graph, &[], &state)?.compute()?;
    /// }
    /// assert_eq!(state.get::<f32>("total")?, [7.0]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`compile`](Self::compile), for the state's tensors as for weights. It is also
    /// [`Error::Invalid`] if two sets hold the same weight.
    pub fn compile_with(
        &self,
        graph: &Graph,
        weights: &[&Weights],
        state: &State,
    ) -> Result<Program> {
        self.link(graph, Signature::of(graph)?, weights, state)
    }

    /// Builds a graph's pipelines, so that compiling it later is quick. It needs no weights, so
    /// one thread can do this while another loads them.
    ///
    /// # Errors
    ///
    /// [`Error::Graph`] or [`Error::Unsupported`], as for [`compile`](Self::compile).
    pub fn prepare(&self, graph: &Graph) -> Result<()> {
        self.backend().prepare(graph, self.limits(), self.options())
    }

    fn link(
        &self,
        graph: &Graph,
        signature: Signature,
        weights: &[&Weights],
        state: &State,
    ) -> Result<Program> {
        self.check_owns(&state.0.device, format_args!("the state"))?;
        let mut job = Job {
            graph,
            limits: self.limits(),
            options: self.options(),
            inputs: &signature.inputs,
            outputs: &signature.outputs,
            weights: Default::default(),
            state: &state.0.memory,
            state_positions: Default::default(),
        };
        for declared in &signature.weights {
            job.weights.insert(&declared.name, Weights::locate(weights, declared, self)?);
        }
        for declared in &signature.state {
            job.state_positions.insert(&declared.name, state.0.catalog.find_declared(declared)?);
        }
        let executable = self.backend().compile(&job)?;
        let positions = |tensors: &[TensorInfo]| {
            tensors.iter().map(|info| state.0.catalog.find(&info.name)).collect::<Result<_>>()
        };
        let unset = |info: &TensorInfo| {
            if info.bytes() == 0 { InputStatus::Set } else { InputStatus::Unset }
        };
        let (own, checked) = signature.outputs.split_at(signature.own_outputs);
        Ok(Program {
            executable,
            statuses: signature.inputs.iter().map(unset).collect(),
            inputs: Catalog::new("input", signature.inputs)?,
            outputs: Catalog::new("output", own.to_vec())?,
            checks: signature.checks,
            checked_outputs: checked.iter().map(TensorInfo::bytes).collect(),
            state: state.clone(),
            usage: Usage {
                needs: positions(&signature.parameters)?,
                writes: positions(&signature.written)?,
            },
            progress: Progress::NoOutputs,
            canceller: Canceller(Arc::default()),
        })
    }
}

impl Program {
    /// Sets an input, which keeps its value between runs. Waits for a run in flight first.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] for an unknown name, [`Error::Mismatch`] for another type or length, and
    /// the error of the run in flight if that fails.
    pub fn set<T: Element>(&mut self, name: &str, values: &[T]) -> Result<()> {
        let position = self.inputs.find_elements(name, T::DTYPE, values.len())?;
        self.write(position, bytemuck::cast_slice(values))
    }

    /// Sets an input of any type from bytes that are laid out as in GGUF.
    ///
    /// # Errors
    ///
    /// As for [`set`](Self::set).
    pub fn set_bytes(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        self.write(self.inputs.find_bytes(name, bytes.len())?, bytes)
    }

    /// Runs the graph and waits for it. Every input must have been set.
    ///
    /// # Errors
    ///
    /// - [`Error::NoValues`] if an input was never set, or a parameter never initialized.
    /// - [`Error::Graph`], with the op and the line, for an index past the end of its tensor. One
    ///   in an input is found before the run starts, which leaves the state as it was.
    /// - [`Error::InvalidState`] after a failed run that wrote the state, until [`State::reset`].
    /// - [`Error::Cancelled`] and [`Error::DeviceLost`].
    pub fn compute(&mut self) -> Result<()> {
        if self.canceller.0.swap(false, Ordering::Relaxed) {
            return Err(Error::Cancelled);
        }
        self.start(Run::Until(&self.canceller().0))?;
        self.wait()
    }

    /// Queues a whole run, which cannot be cancelled, and returns; the CPU runs it at once.
    ///
    /// Programs on one [`State`] run in the order submitted, so a second may be submitted while
    /// the first is in flight. This waits only for the same program's earlier run.
    ///
    /// ```
    /// # use vkgraph::{DType, Device, Graph, Weights};
    /// # let graph = Graph::new();
    /// # graph.output("y", graph.input("x", DType::F32, [2]) * 2.0);
    /// # let mut program = Device::best()?.compile(&graph, &Weights::default())?;
    /// program.set("x", &[1.0_f32, 2.0])?;
    /// program.submit()?;
    /// // The host is free until it asks for a result.
    /// assert_eq!(program.get::<f32>("y")?, [2.0, 4.0]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`compute`](Self::compute). A failure during the run comes from [`wait`](Self::wait).
    pub fn submit(&mut self) -> Result<()> {
        self.start(Run::Whole)
    }

    /// Waits for the run in flight, if there is one.
    ///
    /// # Errors
    ///
    /// [`Error::Graph`] if the run computed an index past the end, and [`Error::DeviceLost`].
    pub fn wait(&mut self) -> Result<()> {
        if self.progress == Progress::InFlight {
            self.progress = Progress::NoOutputs;
            match self.executable.wait().and_then(|()| self.check_computed_indices()) {
                Ok(()) => self.progress = Progress::Done,
                Err(error) => {
                    if !self.usage.writes.is_empty() {
                        self.state.invalidate(&error);
                    }
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// Reads an output of the latest run, and waits for that first. `T` is the output's own type,
    /// but `Bool` can also be read as numbers.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] for an unknown name, [`Error::Mismatch`] for another type,
    /// [`Error::NoValues`] until a run has succeeded, and those of [`wait`](Self::wait).
    pub fn get<T: Element>(&mut self, name: &str) -> Result<Vec<T>> {
        let info = &self.outputs()[self.outputs.find_readable(name, T::DTYPE)?];
        let mut values = bytemuck::zeroed_vec(info.shape.elements());
        self.get_into(name, &mut values)?;
        Ok(values)
    }

    /// Like [`get`](Self::get), but allocates nothing unless the output is `Bool`.
    ///
    /// ```
    /// # use vkgraph::{DType, Device, Graph, Weights};
    /// # let graph = Graph::new();
    /// # graph.output("y", graph.input("x", DType::F32, [2]) * 2.0);
    /// # let mut program = Device::best()?.compile(&graph, &Weights::default())?;
    /// let mut y = [0.0_f32; 2];
    /// for x in [1.0_f32, 2.0] {
    ///     program.set("x", &[x; 2])?;
    ///     program.compute()?;
    ///     program.get_into("y", &mut y)?;
    ///     assert_eq!(y, [2.0 * x; 2]);
    /// }
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`get`](Self::get), and [`Error::Mismatch`] if `out` has another length.
    pub fn get_into<T: Element>(&mut self, name: &str, out: &mut [T]) -> Result<()> {
        let position = self.outputs.find_readable(name, T::DTYPE)?;
        let TensorInfo { dtype, shape, .. } = &self.outputs()[position];
        self.outputs.check_len(position, shape.elements(), out.len(), "elements")?;
        read_elements(*dtype, out, |bytes| self.get_bytes_into(name, bytes))
    }

    /// An `F32` output without a copy, in the host memory where a GPU has left it. It is `None` on
    /// the CPU, on a group, and for an output in several buffers: use [`get_into`](Self::get_into).
    ///
    /// # Errors
    ///
    /// As for [`get`](Self::get).
    pub fn view(&mut self, name: &str) -> Result<Option<&[f32]>> {
        let position = self.outputs.find_readable(name, DType::F32)?;
        self.wait_for_output(name)?;
        let is_float = self.outputs()[position].dtype == DType::F32;
        let bytes = self.executable.view(position)?.filter(|_| is_float);
        Ok(bytes.and_then(|bytes| bytemuck::try_cast_slice(bytes).ok()))
    }

    /// Reads an output of any type, laid out as in GGUF.
    ///
    /// # Errors
    /// If there is no such output, or no run has succeeded.
    pub fn get_bytes(&mut self, name: &str) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.outputs()[self.outputs.find(name)?].bytes()];
        self.get_bytes_into(name, &mut bytes)?;
        Ok(bytes)
    }

    pub(super) fn get_bytes_into(&mut self, name: &str, bytes: &mut [u8]) -> Result<()> {
        let position = self.outputs.find_bytes(name, bytes.len())?;
        self.wait_for_output(name)?;
        self.executable.get(position, bytes)
    }

    fn wait_for_output(&mut self, name: &str) -> Result<()> {
        self.wait()?;
        if self.progress != Progress::Done {
            let message = format!("output {name:?} has no value until a run succeeds");
            return Err(Error::NoValues { name: name.to_owned(), message });
        }
        Ok(())
    }

    /// The inputs, in the order declared.
    pub fn inputs(&self) -> &[TensorInfo] {
        self.inputs.tensors()
    }

    /// The outputs, in the order declared.
    pub fn outputs(&self) -> &[TensorInfo] {
        self.outputs.tensors()
    }

    /// The state that it runs on.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// The schedule, unless it runs on the CPU or on a group.
    pub fn plan(&self) -> Option<&Plan> {
        self.executable.plan()
    }

    /// How long the GPU took over each submission of the latest run that was timed.
    ///
    /// A program that might come near [`max_segment_ms`](crate::Options::max_segment_ms) is timed
    /// in its first run, and again if its speed changes. So is each [`profile`](Self::profile).
    pub fn segment_times(&self) -> &[Duration] {
        self.executable.segment_times()
    }

    /// A handle by which another thread can stop [`compute`](Self::compute).
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Runs once like [`compute`](Self::compute), and times each dispatch on the GPU.
    ///
    /// ```
    /// # use vkgraph::{DType, Device, Graph, Weights};
    /// # let graph = Graph::new();
    /// # graph.output("y", graph.input("x", DType::F32, [2]) * 2.0);
    /// # let mut program = Device::best()?.compile(&graph, &Weights::default())?;
    /// program.set("x", &[1.0_f32, 2.0])?;
    /// if program.plan().is_some() {
    ///     for dispatch in program.profile()?.dispatches {
    ///         println!("{:?} {}", dispatch.duration, dispatch.label);
    ///     }
    /// }
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] on the CPU, a group, or a device without timestamps, and those of
    /// [`compute`](Self::compute).
    pub fn profile(&mut self) -> Result<Profile> {
        self.wait()?;
        self.executable.prepare_profile()?;
        self.start(Run::Timed)?;
        self.wait()?;
        Ok(self.executable.profile())
    }

    fn write(&mut self, position: usize, bytes: &[u8]) -> Result<()> {
        self.wait()?;
        self.executable.set(position, bytes)?;
        let name = self.inputs()[position].name.as_str();
        let checks = self.checks.iter().enumerate();
        let mut own = checks.filter(|(_, check)| check.is_input && *check.port == *name);
        let bad =
            own.find_map(|(at, check)| Some(InputStatus::BadIndex(at, check.culprit(bytes)?)));
        self.statuses[position] = bad.unwrap_or(InputStatus::Set);
        Ok(())
    }

    fn check_computed_indices(&mut self) -> Result<()> {
        let checks = self.checks.iter().filter(|check| !check.is_input);
        let positions = self.outputs.tensors().len()..;
        for ((check, &size), position) in checks.zip(&self.checked_outputs).zip(positions) {
            let mut bytes = vec![0; size];
            self.executable.get(position, &mut bytes)?;
            if let Some(index) = check.culprit(&bytes) {
                return Err(check.error(index));
            }
        }
        Ok(())
    }

    pub(super) fn start(&mut self, run: Run) -> Result<()> {
        self.wait()?;
        self.progress = Progress::NoOutputs;
        for (info, status) in self.inputs().iter().zip(&self.statuses) {
            match *status {
                InputStatus::Set => {}
                InputStatus::Unset => {
                    let message = format!("input {info} was never set");
                    return Err(Error::NoValues { name: info.name.clone(), message });
                }
                InputStatus::BadIndex(check, index) => return Err(self.checks[check].error(index)),
            }
        }
        self.state.take_turn(&self.usage, || self.executable.submit(run))?;
        self.progress = Progress::InFlight;
        Ok(())
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // The state outlives the program, and must learn of a failure.
        self.wait().ok();
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut program = f.debug_struct("Program");
        program.field("inputs", &self.inputs()).field("outputs", &self.outputs());
        program.finish_non_exhaustive()
    }
}
