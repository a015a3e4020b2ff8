//! A program of a group: one for each stage, run one after another.
//!
//! Stages share the memory of their inputs and outputs, so the host holds each value from the end
//! of the stage that makes it to the start of the last that reads it.

use std::collections::HashMap;
use std::sync::atomic::Ordering;

use super::streaming::{Slots, Upload};
use crate::backend::cpu::with_threads_awake;
use crate::dtype::TensorInfo;
use crate::error::{Error, Result};
use crate::runtime::backend::{Executable, Run, unresolved};
use crate::runtime::program::Program;
use crate::runtime::state::State;

pub(super) struct StagedProgram {
    /// Each with the upload of its weights, if they are streamed.
    stages: Vec<(Program, Option<Upload>)>,
    inputs: Vec<String>,
    outputs: Vec<String>,
    values: HashMap<String, Vec<u8>>,
    /// The last stage that reads each value, but for inputs and outputs, which stay.
    last_readers: HashMap<String, usize>,
}

impl StagedProgram {
    pub fn new(
        stages: Vec<(Program, Option<Upload>)>,
        inputs: &[TensorInfo],
        outputs: Vec<String>,
    ) -> Self {
        let inputs = Vec::from_iter(inputs.iter().map(|info| info.name.clone()));
        let mut last_readers = HashMap::new();
        for (index, (program, _)) in stages.iter().enumerate() {
            last_readers.extend(program.inputs().iter().map(|info| (info.name.clone(), index)));
        }
        last_readers.retain(|name, _| !inputs.contains(name) && !outputs.contains(name));
        Self { stages, inputs, outputs, values: HashMap::new(), last_readers }
    }

    fn run_stages(&mut self, run: Run, slots: Option<&State>) -> Result<()> {
        let mut unused: Vec<Vec<u8>> = Vec::new();
        for (index, (program, upload)) in self.stages.iter_mut().enumerate() {
            if matches!(run, Run::Until(is_cancelled) if is_cancelled.swap(false, Ordering::Relaxed))
            {
                return Err(Error::Cancelled);
            }
            upload.as_ref().map(|upload| upload.run(slots)).transpose()?;
            for TensorInfo { name, .. } in program.inputs().to_vec() {
                program
                    .set_bytes(&name, self.values.get(&name).ok_or_else(|| unresolved(&name))?)?;
                if self.last_readers.get(&name) == Some(&index) {
                    unused.extend(self.values.remove(&name));
                }
            }
            program.start(run)?;
            program.wait()?;
            for info in program.outputs().to_vec() {
                let reused = unused.iter().position(|bytes| bytes.len() == info.bytes());
                let mut bytes =
                    reused.map_or_else(|| vec![0; info.bytes()], |at| unused.swap_remove(at));
                program.get_bytes_into(&info.name, &mut bytes)?;
                self.values.insert(info.name, bytes);
            }
        }
        Ok(())
    }
}

impl Executable for StagedProgram {
    fn set(&mut self, input: usize, bytes: &[u8]) -> Result<()> {
        bytes.clone_into(self.values.entry(self.inputs[input].clone()).or_default());
        Ok(())
    }

    fn submit(&mut self, run: Run) -> Result<()> {
        // Locked here, because a thread of the pool may take up another program's run while it waits.
        let slots = self.stages.iter().find_map(|(_, upload)| Some(upload.as_ref()?.slots.clone()));
        let slots = slots.as_ref().map(Slots::lock);
        let slots = slots.as_deref().and_then(Option::as_ref);
        // On one of the CPU's threads, no stage waits for a thread to wake.
        if self.stages.iter().filter(|(program, _)| program.plan().is_none()).count() > 1 {
            with_threads_awake(|| self.run_stages(run, slots))
        } else {
            self.run_stages(run, slots)
        }
    }

    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    fn get(&mut self, output: usize, bytes: &mut [u8]) -> Result<()> {
        let name = &self.outputs[output];
        bytes.copy_from_slice(self.values.get(name).ok_or_else(|| unresolved(name))?);
        Ok(())
    }
}
