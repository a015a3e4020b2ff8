//! A plan that is ready to run on a device.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::context::Context;
use super::linked::{Linked, Operands};
use super::pipelines::Pipelines;
use super::queue::Semaphores;
use super::submitter::Submitter;
use super::timestamps::RunTimes;
use crate::compiler::plan::Plan;
use crate::error::Result;
use crate::limits::Limits;

/// Every method that touches memory or submits first waits for the run in flight.
pub(crate) struct Program {
    /// Declared first, because its command buffers must drop before what they use.
    submitter: Submitter,
    linked: Linked,
}

impl Program {
    pub fn new(
        context: &Arc<Context>,
        pipelines: &Pipelines,
        plan: Plan,
        operands: Operands,
        limits: &Limits,
    ) -> Result<Self> {
        let linked = Linked::new(context, pipelines, plan, operands, limits)?;
        let submitter = Submitter::new(&linked, limits)?;
        context.check()?;
        Ok(Self { submitter, linked })
    }

    pub fn plan(&self) -> &Plan {
        &self.linked.plan
    }

    /// Fills one of the plan's inputs from GGUF's layout.
    pub fn set(&mut self, input: usize, bytes: &[u8]) -> Result<()> {
        self.submitter.wait(&self.linked)?;
        self.linked.write_input(input, bytes)
    }

    /// Reads one of the plan's outputs into GGUF's layout.
    pub fn get(&mut self, output: usize, bytes: &mut [u8]) -> Result<()> {
        self.submitter.wait(&self.linked)?;
        self.linked.read_output(output, bytes)
    }

    /// Queues a run. Given `cancel`, it stays just ahead of the device, and stops and clears the
    /// flag if it finds it set.
    pub fn submit(&mut self, cancel: Option<&AtomicBool>) -> Result<()> {
        match cancel {
            Some(cancel) => self.submitter.submit_until(&self.linked, cancel),
            // SAFETY: there are no semaphores.
            None => unsafe { self.submit_between(Semaphores::default()) },
        }
    }

    /// Queues a whole run, which waits for some semaphores and then signals others.
    ///
    /// # Safety
    ///
    /// The semaphores may be waited for and signalled, and live until that is done.
    pub unsafe fn submit_between(&mut self, semaphores: Semaphores) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.submitter.submit_all(&self.linked, semaphores) }
    }

    /// Records the commands for `submit_timed`, or says why the device cannot be profiled.
    pub fn prepare_timed(&mut self) -> Result<()> {
        self.submitter.prepare_profile(&self.linked)
    }

    /// Queues a run in which each dispatch is alone and timed.
    pub fn submit_timed(&mut self) -> Result<()> {
        self.submitter.submit_profile(&self.linked)
    }

    /// Waits for the run that was submitted, and checks its guards.
    pub fn wait(&mut self) -> Result<()> {
        self.submitter.wait_and_prepare(&self.linked)?;
        self.linked.check_guards()
    }

    /// The times of the latest timed run.
    pub fn times(&self) -> &RunTimes {
        &self.submitter.times
    }
}
