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

/// Counts the calls of `with_threads_awake`.
static RUNS: AtomicUsize = AtomicUsize::new(0);

/// Runs `work` while the pool's other threads look for tasks instead of sleeping. Waking one takes
/// longer than most nodes of a decoding step do. They go on looking until the next run starts,
/// since the next step, or the next layer of a model that is shared with a GPU, comes soon.
pub(super) fn with_threads_awake<T: Send>(work: impl FnOnce() -> T + Send) -> T {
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
    rayon::scope(|_| work())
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
