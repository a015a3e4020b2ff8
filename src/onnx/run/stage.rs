//! A compiled stage, and running it.

use std::collections::HashMap;
use std::sync::Arc;

use super::task::{Action, Held, Remainder, Task};
use crate::onnx::array::{Array, Type};
use crate::onnx::builder::read;
use crate::onnx::node::Node;
use crate::onnx::ops::{self, Run};
use crate::onnx::value::Id;
use crate::{DType, Error, Program, Result, Shape};

/// The values that the host has during a run: the inputs, and what was read back or computed here.
pub(super) type HostValues = HashMap<Id, Array>;

/// What a stage was built for.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Signature {
    /// The number of the stage that ran before it.
    earlier: Option<usize>,
    /// Of each value that it may be fed.
    types: Vec<(DType, Shape)>,
}

impl Signature {
    pub fn new(earlier: Option<usize>, remainder: &Remainder, host: &HostValues) -> Self {
        let types = remainder.fed.iter().map(|id| (host[id].dtype, host[id].shape.clone()));
        Self { earlier, types: types.collect() }
    }
}

/// What the host does around a stage's program.
#[derive(Default)]
pub(super) struct Routine {
    /// Fed values that decided a size or a branch. The stage is right only for these.
    pub guards: Vec<(Id, Array)>,
    /// The program's outputs, which are named by their numbers.
    pub reads: Vec<(Id, Type)>,
    /// Tasks that follow the program, with their inputs.
    pub host_tasks: Vec<(Arc<Task>, Vec<Option<Held>>)>,
}

pub(super) struct Stage {
    pub number: usize,
    pub routine: Routine,
    /// `None` if the device has nothing to do.
    pub program: Option<Program>,
    /// The program's inputs, each with the id of the array that it was last set to.
    pub feeds: Vec<(Id, Option<u64>)>,
    pub remainder: Arc<Remainder>,
    /// The number of the last run that used it.
    pub last_run: u64,
}

impl Stage {
    pub fn suits(&self, host: &HostValues) -> bool {
        self.routine.guards.iter().all(|(id, expected)| host[id].bytes == expected.bytes)
    }

    /// `compute` runs the program once its inputs are set.
    pub fn run(
        &mut self,
        host: &mut HostValues,
        outputs: &mut [Option<Array>],
        compute: &mut dyn FnMut(&mut Program) -> Result<()>,
    ) -> Result<()> {
        if let Some(program) = &mut self.program {
            for (id, last) in self.feeds.iter_mut().filter(|(id, last)| *last != Some(host[id].id))
            {
                program.set_bytes(&id.to_string(), &host[id].bytes)?;
                *last = Some(host[id].id);
            }
            compute(program)?;
            for &(id, kind) in &self.routine.reads {
                host.insert(id, read(program, &id.to_string(), kind)?);
            }
        }
        for (task, inputs) in &self.routine.host_tasks {
            let array = |held: &Held| match held {
                Held::Known(array) => Ok(array.clone()),
                Held::Fed(id) => Ok(host[id].clone()),
                _ => Err(Error::Invalid("a sequence is given for a tensor".into())),
            };
            let inputs = inputs.iter().map(|held| held.as_ref().map(array).transpose());
            let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
            if let Action::Output(at) = task.action {
                outputs[at] = inputs.remove(0);
            } else if let Some(node) = task.node() {
                let results = on_host(node, &inputs).map_err(|error| blame(node, error))?;
                let ids = task.outputs.iter().zip(results);
                host.extend(ids.filter_map(|(id, array)| Some(((*id)?, array.narrowed()))));
            }
        }
        Ok(())
    }
}

/// Runs an operator whose result has a size that depends on the data.
pub(super) fn on_host(node: &Node, inputs: &[Option<Array>]) -> Result<Vec<Array>> {
    let Run::Host(run) = ops::at(node.row).run else { unreachable!("{} is traced", node.op) };
    let results = run(node, inputs)?;
    crate::onnx::ensure!(results.len() >= node.outputs.len(), "it has too many outputs");
    Ok(results)
}

/// Says which node an error is about.
pub(super) fn blame(node: &Node, error: Error) -> Error {
    let label = &node.label;
    match error {
        Error::Invalid(message) => Error::Invalid(format!("{label}: {message}")),
        Error::Unsupported(message) => Error::Unsupported(format!("{label}: {message}")),
        Error::Graph { op, message, .. } => Error::Invalid(format!("{label}: {op}: {message}")),
        other => other,
    }
}
