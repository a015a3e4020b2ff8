//! Which tokens each step computes, and in which pages. It knows no device.

use std::collections::VecDeque;

use super::pool::{Pool, Prefix};
use super::snapshots::Snapshots;
use crate::llm::step::{Output, PAGE, Slot};

/// Steps are padded to a power of two. One with more padding than this is cut in two instead.
const MAX_PADDING: usize = 64;

#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    pub parallel: usize,
    pub batch: usize,
    /// The pool must hold the longest sequence. Without one, a text is computed in a single step,
    /// and each of its tokens sees all of it.
    pub pages: Option<usize>,
    /// The rows of recurrent state after those of the running sequences: 0 if there is no such state.
    pub snapshots: usize,
    /// With LongRoPE, the longest sequence that takes the short factors.
    pub short_rope_context: Option<usize>,
}

impl Rules {
    fn pages_for(&self, tokens: usize) -> usize {
        self.pages.map_or(0, |_| tokens.div_ceil(PAGE))
    }

    fn has_long_rope(&self, tokens: usize) -> bool {
        self.short_rope_context.is_some_and(|short| tokens > short)
    }

    /// An embedding needs the rows of all its tokens, which no page keeps.
    fn shares(&self, output: Output) -> bool {
        self.pages.is_some() && output == Output::Logits
    }
}

pub(super) struct Sequence<J> {
    /// The prompt, and then the answer so far.
    pub tokens: Vec<u32>,
    pub job: J,
    output: Output,
    tenant: u64,
    /// How many of the tokens the cache holds.
    computed: usize,
    pages: Vec<usize>,
    /// The text in its full pages, if it shares them.
    prefix: Prefix,
    has_long_rope: bool,
    /// Its row of the recurrent states, while it runs.
    seat: usize,
    /// The snapshot that it starts from, until that has been copied to its seat.
    source: Option<usize>,
    /// The latest snapshot of its answer, which the next one replaces.
    snapshot: Option<Prefix>,
}

impl<J> Sequence<J> {
    pub fn new(tokens: Vec<u32>, output: Output, tenant: u64, job: J) -> Self {
        let (has_long_rope, pages) = (false, Vec::new());
        let prefix = Prefix::Empty { tenant, has_long_rope };
        Self {
            tokens,
            job,
            output,
            tenant,
            computed: 0,
            pages,
            prefix,
            has_long_rope,
            seat: 0,
            source: None,
            snapshot: None,
        }
    }

    pub fn computed(&self) -> usize {
        self.computed
    }

    fn pending(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// How many tokens it can compute in one step. A recurrent model stops at the end of a prompt's
    /// last full page, for a snapshot.
    fn ready(&self, rules: &Rules) -> usize {
        let stop = (self.tokens.len() - 1) / PAGE * PAGE;
        let stops = rules.snapshots > 0 && rules.shares(self.output) && self.computed < stop;
        if stops { stop - self.computed } else { self.pending() }
    }

    /// Gives up its pages, the last first, so that a text is evicted from its end.
    fn release(&mut self, pool: &mut Pool) {
        self.pages.drain(..).rev().for_each(|page| pool.release(page));
        self.computed = 0;
    }

    /// Takes pages for all its tokens, or changes nothing. It must hold none.
    fn place(&mut self, pool: &mut Pool, snapshots: &mut Snapshots, rules: &Rules) -> bool {
        let has_long_rope = rules.has_long_rope(self.tokens.len());
        let empty = Prefix::Empty { tenant: self.tenant, has_long_rope };
        let mut found: Vec<(usize, Prefix)> = Vec::new();
        let end = |found: &[(usize, Prefix)]| found.last().map_or(empty, |&(_, prefix)| prefix);
        if rules.shares(self.output) {
            // The last token is always computed, for its logits.
            for tokens in self.tokens[..self.tokens.len() - 1].as_chunks().0 {
                let Some(page) = pool.find(end(&found), tokens) else { break };
                found.push(page);
            }
        }
        if rules.snapshots > 0 {
            let last = found.iter().rposition(|&(_, prefix)| snapshots.has(prefix));
            found.truncate(last.map_or(0, |last| last + 1));
        }
        let held = found.iter().filter(|&&(page, _)| pool.is_held(page)).count();
        if rules.pages_for(self.tokens.len()) - held > pool.available() {
            return false;
        }
        self.pages.extend(found.iter().map(|&(page, _)| page));
        self.pages.iter().for_each(|&page| pool.hold(page));
        (self.computed, self.prefix) = (found.len() * PAGE, end(&found));
        (self.has_long_rope, self.source) = (has_long_rope, snapshots.find(self.prefix));
        self.grow(pool, snapshots, rules)
    }

    /// Takes the pages that its new tokens need, and tells whether there were enough.
    fn grow(&mut self, pool: &mut Pool, snapshots: &mut Snapshots, rules: &Rules) -> bool {
        // With other factors, all that the cache holds of it is out of date.
        if rules.has_long_rope(self.tokens.len()) != self.has_long_rope {
            self.release(pool);
            return self.place(pool, snapshots, rules);
        }
        while self.pages.len() < rules.pages_for(self.tokens.len()) {
            let Some(page) = pool.allocate() else { return false };
            self.pages.push(page);
        }
        true
    }
}

/// The tokens of one sequence in a step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Chunk {
    /// Its sequence's place among the running ones.
    pub index: usize,
    pub len: usize,
    /// How many of its tokens, counted from the last, are wanted.
    pub rows: usize,
}

/// A copy of the recurrent state from one row to another.
#[derive(Clone, Copy, Debug)]
pub(super) struct StateCopy {
    pub from: usize,
    pub to: usize,
}

pub(super) struct Step {
    pub output: Output,
    /// In the order of the slots, and of the running sequences.
    pub chunks: Vec<Chunk>,
    pub slots: Vec<Slot>,
    /// The pages of the chunks' sequences, end to end.
    pub table: Vec<i32>,
    /// To be made before the step.
    pub restores: Vec<StateCopy>,
}

pub(super) struct Scheduler<J> {
    rules: Rules,
    pub pool: Pool,
    snapshots: Snapshots,
    /// The oldest first. There are never more than a step has tokens.
    pub running: Vec<Sequence<J>>,
    pub waiting: VecDeque<Sequence<J>>,
    pub preemptions: u64,
    last_output: Output,
}

impl<J> Scheduler<J> {
    pub fn new(rules: Rules) -> Self {
        let (running, waiting, preemptions) = Default::default();
        let pool = Pool::new(rules.pages.unwrap_or(0));
        let snapshots = Snapshots::new(rules.parallel..rules.parallel + rules.snapshots);
        Self { rules, pool, snapshots, running, waiting, preemptions, last_output: Output::Logits }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// Takes sequences out. Their full pages stay in the cache until the room is needed.
    pub fn remove(&mut self, is_over: impl Fn(&J) -> bool) -> Vec<J> {
        let mut over: Vec<_> = self.running.extract_if(.., |one| is_over(&one.job)).collect();
        over.iter_mut().for_each(|sequence| sequence.release(&mut self.pool));
        if self.waiting.iter().any(|one| is_over(&one.job)) {
            let (ended, rest): (Vec<_>, _) =
                self.waiting.drain(..).partition(|one| is_over(&one.job));
            self.waiting = rest.into();
            over.extend(ended);
        }
        over.into_iter().map(|sequence| sequence.job).collect()
    }

    /// The next step, unless there is nothing to do.
    pub fn plan(&mut self) -> Option<Step> {
        self.make_room();
        self.admit();
        // Embeddings and answers have different programs, so they take turns.
        let mut outputs = self.running.iter().map(|sequence| sequence.output);
        let output =
            outputs.clone().find(|&output| output != self.last_output).or(outputs.next())?;
        self.last_output = output;
        let restore =
            |one: &mut Sequence<J>| Some(StateCopy { from: one.source.take()?, to: one.seat });
        let restores = self.running.iter_mut().filter_map(restore).collect();
        let mut step =
            Step { output, chunks: self.chunks(output), slots: vec![], table: vec![], restores };
        for &Chunk { index, len, rows } in &step.chunks {
            let Sequence { ref tokens, ref pages, computed, seat, .. } = self.running[index];
            let (is_paged, end) = (self.rules.pages.is_some(), computed + len);
            let first = if is_paged { step.table.len() * PAGE } else { step.slots.len() };
            step.table.extend(pages[..self.rules.pages_for(end)].iter().map(|&page| page as i32));
            step.slots.extend((computed..end).map(|position| {
                let (cell, seen) = match is_paged {
                    true => (pages[position / PAGE] * PAGE + position % PAGE, position + 1),
                    false => (first + position, end),
                };
                Slot {
                    token: tokens[position] as i32,
                    position: position as i32,
                    sequence: seat as i32,
                    cell: cell as i32,
                    sees: [first as i32, (first + seen) as i32],
                    length: tokens.len() as i32,
                    is_wanted: position + rows >= end,
                }
            }));
        }
        Some(step)
    }

    /// Notes that a step has run, and shares the pages that it filled. Returns the snapshots to
    /// take, in order.
    pub fn advance(&mut self, step: &Step) -> Vec<StateCopy> {
        let mut copies = Vec::new();
        for chunk in &step.chunks {
            let sequence = &mut self.running[chunk.index];
            let filled = sequence.computed / PAGE..(sequence.computed + chunk.len) / PAGE;
            sequence.computed += chunk.len;
            if !self.rules.shares(step.output) {
                continue;
            }
            for at in filled {
                let tokens = &sequence.tokens.as_chunks().0[at];
                (sequence.pages[at], sequence.prefix) =
                    self.pool.share(sequence.pages[at], sequence.prefix, tokens);
            }
            if sequence.computed.is_multiple_of(PAGE) && sequence.pending() <= PAGE {
                if sequence.pending() == 0
                    && let Some(earlier) = sequence.snapshot.replace(sequence.prefix)
                {
                    self.snapshots.forget(earlier);
                }
                let row = self.snapshots.add(sequence.prefix);
                copies.extend(row.map(|to| StateCopy { from: sequence.seat, to }));
            }
        }
        copies
    }

    /// Preempts the youngest until the others have their pages. So the oldest always gets on.
    fn make_room(&mut self) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.grow(&mut self.pool, &mut self.snapshots, &self.rules) {
                index += 1;
            } else if let Some(mut youngest) = self.running.pop() {
                youngest.release(&mut self.pool);
                self.waiting.push_front(youngest);
                self.preemptions += 1;
            }
        }
    }

    /// Starts a sequence only when a step has room for it: by then, more of it may be cached.
    fn admit(&mut self) {
        while self.running.len() < self.rules.parallel
            && self.running.iter().map(Sequence::pending).sum::<usize>() < self.rules.batch
            && let Some(next) = self.waiting.front_mut()
            && next.place(&mut self.pool, &mut self.snapshots, &self.rules)
        {
            while self.running.iter().any(|other| other.seat == next.seat) {
                next.seat = (next.seat + 1) % self.rules.parallel;
            }
            self.running.extend(self.waiting.pop_front());
        }
    }

    /// Each sequence that decodes gets its token, and prompts share the rest, the oldest first.
    fn chunks(&self, output: Output) -> Vec<Chunk> {
        let Rules { batch, pages, .. } = self.rules;
        let members = || self.running.iter().enumerate().filter(|(_, one)| one.output == output);
        let ready = || members().map(|(_, one)| one.ready(&self.rules));
        let decoding = ready().filter(|&len| len == 1).count();
        let mut budget = ready().sum::<usize>().min(batch);
        if pages.is_some() && budget.next_power_of_two().min(batch) - budget > MAX_PADDING {
            budget = (budget.next_power_of_two() / 2).max(decoding);
        }
        let mut left = budget - decoding;
        let chunks = members().map(|(index, sequence)| {
            let ready = sequence.ready(&self.rules);
            let len = match ready {
                1 => 1,
                _ if pages.is_none() && ready > left => 0,
                _ => ready.min(left),
            };
            left -= if ready == 1 { 0 } else { len };
            let is_last = len == sequence.pending();
            let rows = if output == Output::Hidden { len } else { usize::from(is_last) };
            Chunk { index, len, rows }
        });
        chunks.filter(|chunk| chunk.len > 0).collect()
    }
}

#[cfg(test)]
mod tests;
