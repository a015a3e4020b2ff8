//! Sharing a node's work among threads.

use bytemuck::Zeroable;
use rayon::iter::{IndexedParallelIterator, ParallelIterator};

use super::memory::zeroed;
use crate::error::Result;

/// The least work, in elementwise operations, that pays for handing it to another thread.
const GRAIN: usize = 8192;

/// Runs every task, with its number and `scratch_len` elements of scratch memory.
///
/// Each costs about `cost` elementwise operations. A small node never leaves the calling thread.
pub(super) fn for_each<Tasks: IndexedParallelIterator, Scratch: Zeroable + Send>(
    tasks: Tasks,
    cost: usize,
    scratch_len: usize,
    run: impl Fn(usize, Tasks::Item, &mut [Scratch]) -> Result<()> + Sync,
) -> Result<()> {
    let tasks = tasks.enumerate().with_min_len(GRAIN.div_ceil(cost.max(1)));
    tasks.try_for_each_init(Vec::new, |scratch, (number, task)| {
        if scratch.len() < scratch_len {
            *scratch = zeroed(scratch_len)?;
        }
        run(number, task, scratch)
    })
}
