//! Counts a device's memory, so that running out is an early error with figures in it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::{Error, Result};

/// The bytes that are reserved on one device. Clones share the count.
#[derive(Clone, Debug, Default)]
pub(crate) struct MemoryBudget(Arc<AtomicU64>);

/// Bytes that count as used until this is dropped.
#[derive(Debug)]
pub(crate) struct Reservation {
    budget: MemoryBudget,
    bytes: u64,
}

impl MemoryBudget {
    pub fn used(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    /// Takes `bytes` for `purpose`, unless the total would exceed `limit`.
    pub fn reserve(&self, purpose: &str, bytes: u64, limit: u64) -> Result<Reservation> {
        let add = |used: u64| used.checked_add(bytes).filter(|&total| total <= limit);
        match self.0.try_update(Ordering::Relaxed, Ordering::Relaxed, add) {
            Ok(_) => Ok(Reservation { budget: self.clone(), bytes }),
            Err(used) => Err(Error::OutOfMemory(format!(
                "{} needed for {purpose}, but {} of the budget of {} is free",
                size(bytes),
                size(limit.saturating_sub(used)),
                size(limit)
            ))),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// A number of bytes, for people to read.
pub(crate) fn size(bytes: u64) -> String {
    match [("GiB", 30), ("MiB", 20), ("KiB", 10)].into_iter().find(|unit| bytes >> unit.1 > 0) {
        Some((unit, shift)) => format!("{:.2} {unit}", bytes as f64 / f64::from(1 << shift)),
        None => format!("{bytes} B"),
    }
}
