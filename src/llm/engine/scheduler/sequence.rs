//! A request's tokens, and the pages that it holds for them.

use std::collections::VecDeque;

use super::cache::{Cache, Rules};
use crate::llm::engine::images::Images;
use crate::llm::engine::pool::{Contents, Pool, Prefix, Reuse};
use crate::llm::step::{Output, PAGE};

/// What is drafted for a sequence. It starts anew whenever the sequence does.
#[derive(Default)]
pub(in crate::llm::engine) struct Drafts {
    /// The tokens that may follow its own.
    pub tokens: Vec<u32>,
    /// How many of its tokens the drafting model has in its cache.
    pub fed: usize,
    /// For an MTP layer, the hidden vectors of the tokens after those.
    pub hidden: Vec<f32>,
}

pub(in crate::llm::engine) struct Sequence<J> {
    /// The prompt, and then the answer so far.
    pub tokens: Vec<u32>,
    pub images: Images,
    pub drafts: Drafts,
    pub job: J,
    pub(super) output: Output,
    pub(super) tenant: u64,
    /// How many of the tokens the cache holds.
    pub(super) computed: usize,
    pub(super) pages: Vec<usize>,
    /// Its pages in the window's pool, after the `passed` that it has given up.
    window_pages: VecDeque<usize>,
    passed: usize,
    /// The pages at which another prompt is likely to part from it: where it parted from the cached
    /// text, and where its own prompt ends.
    forks: [usize; 2],
    /// The text in its full pages, if it shares them.
    prefix: Prefix,
    has_long_rope: bool,
    /// Its row of the recurrent states, while it runs.
    pub seat: usize,
    /// The snapshot that it starts from, until that has been copied to its seat.
    pub(super) source: Option<usize>,
    /// The latest snapshot of its answer, which the next one replaces.
    snapshot: Option<Prefix>,
}

impl<J> Sequence<J> {
    pub fn new(tokens: Vec<u32>, output: Output, tenant: u64, job: J) -> Self {
        Self {
            tokens,
            images: Images::default(),
            drafts: Drafts::default(),
            job,
            output,
            tenant,
            computed: 0,
            pages: Vec::new(),
            window_pages: VecDeque::new(),
            passed: 0,
            forks: [0; 2],
            prefix: Prefix::Empty { tenant, has_long_rope: false },
            has_long_rope: false,
            seat: 0,
            source: None,
            snapshot: None,
        }
    }

    pub fn computed(&self) -> usize {
        self.computed
    }

    pub fn pending(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// One of its tokens, or of its drafts after those.
    pub(super) fn token(&self, index: usize) -> u32 {
        let draft = || self.drafts.tokens[index - self.tokens.len()];
        self.tokens.get(index).copied().unwrap_or_else(draft)
    }

    /// How many drafts may follow its tokens. They stop where LongRoPE would change its factors,
    /// and where a snapshot is due.
    pub fn room_for_drafts(&self, rules: &Rules) -> usize {
        let len = self.tokens.len();
        let short_rope = rules.short_rope_context.filter(|_| !self.has_long_rope);
        let page_end = rules.replays().then(|| (self.computed / PAGE + 1) * PAGE);
        let held = (self.pages.len() * PAGE).min(rules.context);
        let end = short_rope.into_iter().chain(page_end).fold(held, usize::min);
        end.saturating_sub(len).min(rules.max_drafts)
    }

    fn contents(&self, page: usize) -> Contents {
        (self.tokens.as_chunks().0[page], self.images.digest(page * PAGE..(page + 1) * PAGE))
    }

    /// How many tokens it can compute in one step. A recurrent model stops at the end of a prompt's
    /// last full page, for a snapshot.
    pub(super) fn ready(&self, rules: &Rules) -> usize {
        let stop = (self.tokens.len() - 1) / PAGE * PAGE;
        let stops = rules.snapshots > 0 && rules.shares(self.output) && self.computed < stop;
        if stops { stop - self.computed } else { self.pending() }
    }

    /// The window pool's page for its page number `at`, unless the window has passed that.
    pub(super) fn window_page(&self, at: usize) -> Option<usize> {
        self.window_pages.get(at.checked_sub(self.passed)?).copied()
    }

    /// Gives up its pages, the last first, so that a text is evicted from its end.
    pub(super) fn release(&mut self, Cache { pool, window_pool, .. }: &mut Cache) {
        self.pages.drain(..).rev().for_each(|page| pool.release(page, Reuse::Likely));
        self.window_pages.drain(..).rev().for_each(|page| window_pool.release(page, Reuse::Likely));
        self.computed = 0;
    }

    /// Takes the pages that it needs to start, or changes nothing. It must hold none.
    pub(super) fn place(&mut self, cache: &mut Cache) -> bool {
        let (rules, len) = (cache.rules, self.tokens.len());
        let has_long_rope = rules.has_long_rope(len);
        // The text before each page that was found, and after the last.
        let mut prefixes = vec![Prefix::Empty { tenant: self.tenant, has_long_rope }];
        let (mut found, mut in_window) = (Vec::new(), Vec::new());
        // The last token is always computed, for its logits.
        let known = if rules.shares(self.output) { len - 1 } else { 0 };
        for contents in (0..known / PAGE).map(|page| self.contents(page)) {
            let before = prefixes[found.len()];
            let Some((page, after)) = cache.pool.find(before, &contents) else { break };
            in_window.push(cache.window_pool.find(before, &contents).map(|(page, _)| page));
            found.push(page);
            prefixes.push(after);
        }
        let can_resume = |&at: &usize| {
            (rules.snapshots == 0 || cache.snapshots.has(prefixes[at]))
                && in_window[rules.window_start(at)..at].iter().all(Option::is_some)
        };
        let start = (1..=found.len()).rev().find(can_resume).unwrap_or(0);
        let passed = rules.window_start(start);
        let in_window: Vec<_> = in_window[passed..start].iter().flatten().copied().collect();
        let window_count = self.window_end(start * PAGE, &rules).saturating_sub(passed);
        if !cache.pool.has_room(rules.pages_for(rules.reach(len)), &found[..start])
            || !cache.window_pool.has_room(window_count, &in_window)
        {
            return false;
        }

        self.forks = [found.len(), len / PAGE];
        found.truncate(start);
        found.iter().for_each(|&page| cache.pool.hold(page));
        in_window.iter().for_each(|&page| cache.window_pool.hold(page));
        (self.pages, self.window_pages, self.passed) = (found, in_window.into(), passed);
        (self.computed, self.prefix) = (start * PAGE, prefixes[start]);
        (self.has_long_rope, self.source) = (has_long_rope, cache.snapshots.find(self.prefix));
        self.drafts = Drafts { fed: self.computed, ..Drafts::default() };
        self.grow(cache)
    }

    /// Takes the pages that its new tokens need, and tells whether there were enough.
    pub(super) fn grow(&mut self, cache: &mut Cache) -> bool {
        let rules = cache.rules;
        // With other factors, all that the cache holds of it is out of date.
        if rules.has_long_rope(self.tokens.len()) != self.has_long_rope {
            self.release(cache);
            return self.place(cache);
        }
        let lacking = rules.pages_for(rules.reach(self.tokens.len())) - self.pages.len();
        let window_end = self.window_end(self.computed, &rules);
        let window_lacking = window_end.saturating_sub(self.passed + self.window_pages.len());
        take(&mut cache.pool, lacking, &mut self.pages)
            && take(&mut cache.window_pool, window_lacking, &mut self.window_pages)
    }

    /// The end of the pages that it needs in the window's pool for a step after `computed` tokens.
    fn window_end(&self, computed: usize, rules: &Rules) -> usize {
        let end = rules.reach(self.tokens.len()).min(computed + rules.batch);
        rules.window.map_or(0, |_| end.div_ceil(PAGE))
    }

    /// Notes that `len` more tokens were computed. It shares the pages that they filled, and gives
    /// up those that the window has passed. Returns the row for a snapshot, if one is due.
    pub(super) fn advance(
        &mut self,
        len: usize,
        has_answered: bool,
        cache: &mut Cache,
    ) -> Option<usize> {
        let (rules, filled) = (cache.rules, self.computed / PAGE..(self.computed + len) / PAGE);
        let shares = rules.shares(self.output);
        self.computed += len;
        for at in filled.filter(|_| shares) {
            let contents = &self.contents(at);
            if rules.window.is_some() {
                let page = &mut self.window_pages[at - self.passed];
                *page = cache.window_pool.share(*page, self.prefix, contents).0;
            }
            (self.pages[at], self.prefix) = cache.pool.share(self.pages[at], self.prefix, contents);
        }

        while self.passed < rules.window_start(self.computed / PAGE)
            && let Some(page) = self.window_pages.pop_front()
        {
            let needs = |&fork: &usize| {
                (rules.window_start(fork.saturating_sub(1))..fork).contains(&self.passed)
            };
            let reuse = if self.forks.iter().any(needs) { Reuse::Likely } else { Reuse::Unlikely };
            cache.window_pool.release(page, reuse);
            self.passed += 1;
        }

        if !shares || !self.computed.is_multiple_of(PAGE) || self.pending() > PAGE {
            return None;
        }
        if has_answered && let Some(earlier) = self.snapshot.replace(self.prefix) {
            cache.snapshots.forget(earlier);
        }
        cache.snapshots.add(self.prefix)
    }
}

/// Adds `count` pages to `held`, and tells whether the pool had as many.
fn take(pool: &mut Pool, count: usize, held: &mut impl Extend<usize>) -> bool {
    (0..count).all(|_| pool.allocate().map(|page| held.extend([page])).is_some())
}
