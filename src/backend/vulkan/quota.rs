//! A bound on the descriptor sets of software drivers.
//!
//! Lavapipe maps memory for each set, and crashes once Linux refuses: by default at 65,530 mappings
//! in a process.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::{Error, Result};

/// Leaves mappings for compiled kernels and for the rest of the process.
const MAX_SETS: usize = 50_000;

static LIVE_SETS: AtomicUsize = AtomicUsize::new(0);

/// Sets that count against the bound until this is dropped.
pub(super) struct SetQuota(usize);

impl SetQuota {
    pub fn claim(sets: usize) -> Result<Self> {
        let add = |live: usize| Some(live + sets).filter(|&total| total <= MAX_SETS);
        match LIVE_SETS.fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => Ok(Self(sets)),
            Err(live) => Err(Error::Unsupported(format!(
                "a software driver can hold {MAX_SETS} dispatches: this program has {sets}, and \
                 others have {live}"
            ))),
        }
    }
}

impl Drop for SetQuota {
    fn drop(&mut self) {
        LIVE_SETS.fetch_sub(self.0, Relaxed);
    }
}
