//! The side of an engine that its clients see.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use super::job::Job;
use super::layout;
use super::options::EngineOptions;
use super::request::{Event, Request};
use super::scheduler::Sequence;
use super::status::{EngineStats, SharedStatus, copy_of};
use super::worker::Worker;
use crate::llm::constraint::Constraint;
use crate::llm::model::Model;
use crate::llm::placement::{Memory, Placement};
use crate::llm::step::Output;
use crate::{Device, Error, Result};

/// A model on a device that answers many requests at once, on a thread of its own.
///
/// Dropping it waits for the current step, and fails the open requests with [`Error::Cancelled`].
pub struct Engine {
    placement: Placement,
    max_open: usize,
    takes_images: bool,
    status: SharedStatus,
    /// `None` only while it is dropped.
    worker: Option<(Sender<Sequence<Job>>, JoinHandle<()>)>,
}

/// Keeps a request alive. Dropping it cancels the request within a step.
#[derive(Debug)]
#[must_use = "dropping it cancels the request"]
pub struct Ticket(Arc<AtomicBool>);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Engine {
    /// Loads the model, allocates a small cache, and compiles every program that requests will need.
    ///
    /// # Errors
    /// [`Error::Invalid`] if an option is out of its range, [`Error::OutOfMemory`] if the context
    /// does not fit in the device or in `cache_memory`, and a failure of the device.
    pub fn new(model: &Model, device: &Device, options: &EngineOptions) -> Result<Self> {
        let (layout, status) = (layout::place(model, device, options)?, SharedStatus::default());
        let (placement, takes_images) = (layout.target.clone(), options.takes_images);
        let worker = Worker::new(layout, options, status.clone())?;
        let (sender, inbox) = mpsc::channel();
        let thread = (thread::Builder::new().name("vkgraph-engine".to_owned()))
            .spawn(move || worker.run(&inbox))
            .map_err(|cause| Error::Unsupported(format!("cannot start a thread: {cause}")))?;
        let max_open = options.parallel.saturating_add(options.max_queue);
        Ok(Self { placement, max_open, takes_images, status, worker: Some((sender, thread)) })
    }

    /// Queues a request. `listener` is called on the engine's thread, so it must not block.
    ///
    /// # Errors
    /// [`Error::QueueFull`], [`Error::ContextFull`], [`Error::UnknownToken`], [`Error::Invalid`]
    /// for an empty text, an image that does not fit or a setting that is out of its range,
    /// [`Error::Unsupported`] if an embedding model is to generate, and the engine's
    /// [`failure`](Self::failure).
    pub fn submit(
        &self,
        request: Request,
        listener: impl FnMut(Event) + Send + 'static,
    ) -> Result<Ticket> {
        self.submit_constrained(request, None, listener)
    }

    /// Like [`Self::submit`], for an answer whose tokens must be ones that `constraint` allows.
    ///
    /// # Errors
    /// Those of [`Self::submit`].
    pub fn submit_constrained(
        &self,
        request: Request,
        constraint: Option<Box<dyn Constraint>>,
        listener: impl FnMut(Event) + Send + 'static,
    ) -> Result<Ticket> {
        if !request.images.is_empty() && (!self.takes_images || request.output == Output::Hidden) {
            let message = "images need `EngineOptions::takes_images`, and cannot be embedded";
            return Err(Error::Unsupported(message.to_owned()));
        }
        let sequence = Job::accept(&self.placement, request, constraint, Box::new(listener))?;
        let ticket = Ticket(sequence.job.cancelled.clone());
        let mut status = self.status.lock();
        if let Some(error) = &status.failure {
            return Err(copy_of(error));
        }
        if status.open >= self.max_open {
            return Err(Error::QueueFull);
        }
        status.open += 1;
        status.stats.requests += 1;
        drop(status);
        match self.worker.as_ref().map(|(sender, _)| sender.send(sequence).is_ok()) {
            Some(true) => Ok(ticket),
            _ => Err(Error::Internal("the engine's thread has ended".to_owned())),
        }
    }

    /// The most tokens of a prompt and its answer.
    pub fn context(&self) -> usize {
        self.placement.context()
    }

    /// The model that it runs.
    pub fn model(&self) -> &Model {
        &self.placement.model
    }

    /// The device. Of a group, it tells each member's [share](Device::shares).
    pub fn device(&self) -> &Device {
        self.placement.device()
    }

    /// What it takes on the device once its cache has grown, and what was free before.
    pub fn memory(&self) -> Memory {
        self.placement.memory()
    }

    /// Its gauges and counters, as of the last step.
    pub fn stats(&self) -> EngineStats {
        let status = self.status.lock();
        EngineStats { waiting: status.open - status.stats.running, ..status.stats }
    }

    /// The error that stopped it, such as a lost device. Every request then gets that error; to go
    /// on, open the device again and make a new engine.
    pub fn failure(&self) -> Option<Error> {
        self.status.lock().failure.as_ref().map(copy_of)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let Some((sender, thread)) = self.worker.take() else { return };
        drop(sender);
        // A listener may have been its last owner.
        if thread.thread().id() != thread::current().id() {
            thread.join().ok();
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("placement", &self.placement).finish_non_exhaustive()
    }
}
