//! Counts a device's memory, so that running out is an early error with figures in it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::{Error, Result};

/// The bytes that are in use. Clones share the count.
#[derive(Clone, Debug, Default)]
pub(crate) struct MemoryBudget(Arc<AtomicU64>);

/// Bytes that count as used until this is dropped.
#[derive(Debug)]
pub(crate) struct Reservation {
    memory: MemoryBudget,
    bytes: u64,
}

impl MemoryBudget {
    pub fn used(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    /// Takes `bytes` for `purpose`, unless the total would pass `budget`.
    pub fn reserve(&self, purpose: &str, bytes: u64, budget: u64) -> Result<Reservation> {
        let add = |used: u64| used.checked_add(bytes).filter(|&total| total <= budget);
        match self.0.try_update(Ordering::Relaxed, Ordering::Relaxed, add) {
            Ok(_) => Ok(Reservation { memory: self.clone(), bytes }),
            Err(used) => Err(Error::OutOfMemory(format!(
                "{} needed for {purpose}, but {} of the budget of {} is free",
                size(bytes),
                size(budget.saturating_sub(used)),
                size(budget)
            ))),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.memory.0.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// A number of bytes, for people to read.
pub(crate) fn size(bytes: u64) -> String {
    match [("GiB", 30), ("MiB", 20), ("KiB", 10)].into_iter().find(|unit| bytes >> unit.1 > 0) {
        Some((unit, shift)) => format!("{:.2} {unit}", bytes as f64 / f64::from(1 << shift)),
        None => format!("{bytes} B"),
    }
}
