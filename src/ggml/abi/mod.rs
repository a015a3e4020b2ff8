//! The boundary to ggml, and all of the back end's `unsafe`.
//!
//! A callback's arguments are references, because ggml passes valid objects and leaves them alone
//! during the call. Each context pointer is one that this module made.

mod backend;
mod buffer;
mod host;
mod layout;
mod pinned;
mod registry;
mod tensor;
#[cfg(test)]
mod tests;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub(crate) use layout::{Cgraph, Tensor};
use vkgraph::{Error, Result};

/// Keeps a panic from crossing into C.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let panicked = |_| Err(Error::Internal("the ggml back end panicked".to_owned()));
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked)
}

/// The same, where ggml can be told of a failure but not of its cause.
fn logged<T>(work: impl FnOnce() -> Result<T>) -> Option<T> {
    guarded(work).inspect_err(|error| tracing::error!("{error}")).ok()
}
