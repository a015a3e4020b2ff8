//! What an engine's thread tells the others.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::Error;

/// An engine's gauges, and its counters since it began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineStats {
    /// The requests that are running now.
    pub running: usize,
    /// The requests that are waiting now, preempted ones included.
    pub waiting: usize,
    /// How many tokens the cache can hold once it has grown.
    pub cache_tokens: usize,
    /// How many of those it has memory for now.
    pub allocated_cache_tokens: usize,
    /// How much of that the running requests hold. Prefixes that are only kept do not count.
    pub used_cache_tokens: usize,
    /// The requests that were accepted.
    pub requests: u64,
    /// The requests that ended in an error.
    pub failed: u64,
    /// The requests whose ticket was dropped before their end.
    pub cancelled: u64,
    /// The tokens in the prompts of requests that have started.
    pub prompt_tokens: u64,
    /// How many of those were found in the cache.
    pub cached_tokens: u64,
    /// The tokens that were generated.
    pub generated_tokens: u64,
    /// The drafted tokens that the model has checked.
    pub drafted_tokens: u64,
    /// How many of those it would have generated itself.
    pub accepted_tokens: u64,
    /// The passes through the model.
    pub steps: u64,
    /// How often a running request had to give up its pages.
    pub preemptions: u64,
}

#[derive(Default)]
pub(super) struct Status {
    pub stats: EngineStats,
    /// The requests that were accepted and have not ended.
    pub open: usize,
    pub failure: Option<Error>,
}

#[derive(Clone, Default)]
pub(super) struct SharedStatus(Arc<Mutex<Status>>);

impl SharedStatus {
    pub fn lock(&self) -> MutexGuard<'_, Status> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The same error for another request. Kinds that a step should never give become `Internal`.
pub(super) fn copy_of(error: &Error) -> Error {
    match error {
        Error::Cancelled => Error::Cancelled,
        Error::DeviceLost(message) => Error::DeviceLost(message.clone()),
        Error::Format { path, message } => Error::format(path, message),
        Error::Internal(message) => Error::Internal(message.clone()),
        Error::NotFinite(message) => Error::NotFinite(message.clone()),
        Error::OutOfMemory(message) => Error::OutOfMemory(message.clone()),
        Error::Vulkan(message) => Error::Vulkan(message.clone()),
        other => Error::Internal(other.to_string()),
    }
}
