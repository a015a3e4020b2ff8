//! Sharing a node's work among threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use rayon::Yield;
use rayon::iter::{IndexedParallelIterator, ParallelIterator};

use super::memory::zeroed;
use crate::error::Result;

/// The least work, in elementwise operations, that pays for handing it to another thread.
const GRAIN: usize = 8192;

/// How long a thread that stands by looks for work before it sleeps.
const MAX_IDLE: Duration = Duration::from_millis(1);

/// Counts the calls of `wake_threads`.
static RUNS: AtomicUsize = AtomicUsize::new(0);

/// Runs `work` on one of the pool's threads, after [`wake_threads`].
pub(crate) fn with_threads_awake<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    wake_threads();
    rayon::scope(|_| work())
}

/// Makes the pool's threads look for tasks instead of sleeping, until they have been idle for a
/// while or this is called again. Waking one takes longer than most nodes of a decoding step do.
pub(crate) fn wake_threads() {
    let (run, caller) = (RUNS.fetch_add(1, Ordering::Relaxed) + 1, rayon::current_thread_index());
    rayon::spawn_broadcast(move |thread| {
        let mut idle_since = Instant::now();
        while Some(thread.index()) != caller
            && RUNS.load(Ordering::Relaxed) == run
            && idle_since.elapsed() < MAX_IDLE
        {
            match rayon::yield_now() {
                Some(Yield::Executed) => idle_since = Instant::now(),
                _ => thread::yield_now(),
            }
        }
    });
}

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
