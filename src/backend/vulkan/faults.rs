//! Failures on demand, for tests.

use std::sync::atomic::{AtomicIsize, Ordering};

use ash::prelude::VkResult;
use ash::vk;

/// Each counts down, and the call that takes it from 1 to 0 fails.
#[derive(Default)]
pub(super) struct Faults {
    pub allocations: AtomicIsize,
    pub submissions: AtomicIsize,
    pub waits: AtomicIsize,
}

impl Faults {
    pub fn allocation(&self) -> VkResult<()> {
        count_down(&self.allocations, vk::Result::ERROR_OUT_OF_DEVICE_MEMORY)
    }

    pub fn wait(&self) -> VkResult<()> {
        count_down(&self.waits, vk::Result::ERROR_DEVICE_LOST)
    }

    pub fn submission(&self) -> VkResult<()> {
        count_down(&self.submissions, vk::Result::ERROR_DEVICE_LOST)
    }
}

fn count_down(counter: &AtomicIsize, error: vk::Result) -> VkResult<()> {
    if counter.fetch_sub(1, Ordering::Relaxed) == 1 { Err(error) } else { Ok(()) }
}
