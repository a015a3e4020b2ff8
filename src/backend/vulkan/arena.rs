//! Scratch memory that is shared by programs which never run at the same time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use super::choice::Usage;
use super::context::Context;
use super::instance::lock;
use super::memory::{Buffer, Mapped, Region};
use crate::error::Result;
use crate::limits::Limits;

/// What a buffer is for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Purpose {
    Scratch,
    Inputs,
    Outputs,
}

/// A purpose, and the number of a buffer among a program's that have it.
pub(super) type Key = (Purpose, usize);

/// A buffer that is too small is replaced by a larger one, and lives on only as long as the
/// programs that use it.
#[derive(Default)]
pub(crate) struct Arena {
    regions: Mutex<HashMap<Key, Region>>,
    staging: Mutex<HashMap<Key, (u64, HostBuffer)>>,
    turn: Mutex<()>,
}

/// What the host accesses of a buffer of inputs or outputs: a staging buffer, or the buffer itself.
#[derive(Clone)]
pub(super) struct HostBuffer {
    pub buffer: Arc<Buffer>,
    pub mapped: Arc<Mutex<Mapped>>,
}

impl HostBuffer {
    pub fn new(context: &Arc<Context>, bytes: u64, usage: Usage) -> Result<Self> {
        let mapped = Mapped::new(context, bytes, usage)?;
        Ok(Self { buffer: mapped.buffer.clone(), mapped: Arc::new(Mutex::new(mapped)) })
    }
}

impl Arena {
    /// Held while a run is submitted, so that its submissions do not mingle with another's.
    pub fn turn(&self) -> MutexGuard<'_, ()> {
        lock(&self.turn)
    }

    pub(super) fn region(
        &self,
        context: &Arc<Context>,
        key: Key,
        bytes: u64,
        limits: &Limits,
    ) -> Result<Region> {
        let mut regions = lock(&self.regions);
        let region = match regions.remove(&key).filter(|region| region.bytes >= bytes) {
            Some(region) => region,
            None => Region::new(context, "the arena", bytes, limits)?,
        };
        Ok(Region { bytes, ..regions.entry(key).or_insert(region).clone() })
    }

    pub(super) fn staging(
        &self,
        context: &Arc<Context>,
        key: Key,
        bytes: u64,
    ) -> Result<HostBuffer> {
        let mut staging = lock(&self.staging);
        let entry = match staging.remove(&key).filter(|&(size, _)| size >= bytes) {
            Some(entry) => entry,
            None => (bytes, HostBuffer::new(context, bytes, Usage::Host)?),
        };
        Ok(staging.entry(key).or_insert(entry).1.clone())
    }
}
