//! The sizes that the scheduler keeps to, and all that it knows of the cache.

use crate::llm::engine::pool::Pool;
use crate::llm::engine::snapshots::Snapshots;
use crate::llm::step::{Output, PAGE};

#[derive(Clone, Copy, Debug)]
pub(in crate::llm::engine) struct Rules {
    pub parallel: usize,
    pub batch: usize,
    /// The pool must hold the longest sequence. Without one, a text is computed in a single step,
    /// and each of its tokens sees all of it.
    pub pages: Option<usize>,
    /// If layers with a sliding window have a pool of their own: the window's length, and the
    /// pool's size.
    pub window: Option<(usize, usize)>,
    /// The rows of recurrent state after those of the running sequences: 0 if there is no such state.
    pub snapshots: usize,
    /// With LongRoPE, the longest sequence that takes the short factors.
    pub short_rope_context: Option<usize>,
    pub context: usize,
    /// Whether padding costs more than another step would, as it does on a CPU.
    pub avoids_padding: bool,
    /// As in the model's findings.
    pub has_grid: bool,
    pub sees_whole_images: bool,
    /// The most drafts of one sequence, and the most tokens of a step that has any.
    pub max_drafts: usize,
    pub drafting_batch: usize,
}

impl Rules {
    pub(super) fn pages_for(&self, tokens: usize) -> usize {
        self.pages.map_or(0, |_| tokens.div_ceil(PAGE))
    }

    /// The tokens that a sequence of this length holds pages for. Drafts are made after a step
    /// that may have accepted as many, and before any further page has memory.
    pub(super) fn reach(&self, len: usize) -> usize {
        let ahead = if self.max_drafts > 0 { 2 * self.max_drafts + 1 } else { 0 };
        (len + ahead).min(self.context).max(len)
    }

    /// Whether there is recurrent state. It cannot drop a rejected draft, so it goes back to before
    /// the step, and the next step computes the accepted tokens again.
    pub fn replays(&self) -> bool {
        self.snapshots > 0
    }

    /// The row that keeps the recurrent state of the `nth` drafting sequence during a step.
    pub fn backup(&self, nth: usize) -> usize {
        self.parallel + self.snapshots + nth
    }

    /// The first page that a sliding window shows to any token of this page.
    pub(super) fn window_start(&self, page: usize) -> usize {
        self.window.map_or(page, |(len, _)| (page * PAGE + 1).saturating_sub(len) / PAGE)
    }

    pub(super) fn has_long_rope(&self, tokens: usize) -> bool {
        self.short_rope_context.is_some_and(|short| tokens > short)
    }

    /// An embedding needs the rows of all its tokens, which no page keeps.
    pub(super) fn shares(&self, output: Output) -> bool {
        self.pages.is_some() && output == Output::Logits
    }
}

pub(super) struct Cache {
    pub rules: Rules,
    pub pool: Pool,
    /// Its pages are found by the same keys as those of `pool`.
    pub window_pool: Pool,
    pub snapshots: Snapshots,
}

impl Cache {
    pub fn new(rules: Rules) -> Self {
        let snapshots = Snapshots::new(rules.parallel..rules.parallel + rules.snapshots);
        let mut cache =
            Self { rules, pool: Pool::default(), window_pool: Pool::default(), snapshots };
        cache.restore_capacity();
        cache
    }

    pub fn restore_capacity(&mut self) {
        self.pool.capacity = self.rules.pages.unwrap_or(0);
        self.window_pool.capacity = self.rules.window.map_or(0, |(_, pages)| pages);
    }
}
