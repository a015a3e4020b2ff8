//! Which tokens each step computes, and in which pages. It knows no device.

mod cache;
mod sequence;
mod step;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use crate::llm::step::{Output, PAGE};
use cache::Cache;
pub(super) use cache::Rules;
pub(super) use sequence::Sequence;
pub(super) use step::{Chunk, StateCopy, Step};

/// Where padding is avoided, a step with more than this is cut in two instead.
const MAX_PADDING: usize = 64;

/// The sizes that steps are padded to, in ascending order.
pub(super) fn step_sizes(batch: usize) -> impl Iterator<Item = usize> + Clone {
    let between = |&size: &usize| size == 3 || size > 256;
    let sizes = (0..usize::BITS - 1)
        .flat_map(move |bit| [1 << bit].into_iter().chain(Some(3 << bit >> 1).filter(between)));
    sizes.take_while(move |&size| size < batch).chain([batch])
}

/// The most pages of the window's pool that one sequence holds.
pub(super) fn window_pages_of_one(window: usize, batch: usize) -> usize {
    window.div_ceil(PAGE) + batch.div_ceil(PAGE) + 1
}

pub(super) struct Scheduler<J> {
    cache: Cache,
    /// The oldest first. There are never more than a step has tokens.
    pub running: Vec<Sequence<J>>,
    pub waiting: VecDeque<Sequence<J>>,
    pub preemptions: u64,
    last_output: Output,
}

impl<J> Scheduler<J> {
    pub fn new(rules: Rules) -> Self {
        let (running, waiting, preemptions) = Default::default();
        Self {
            cache: Cache::new(rules),
            running,
            waiting,
            preemptions,
            last_output: Output::Logits,
        }
    }

    pub fn rules(&self) -> Rules {
        self.cache.rules
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// The pages that running sequences hold.
    pub fn held_pages(&self) -> usize {
        self.cache.pool.held()
    }

    /// How many pages of a pool the steps so far have needed memory for.
    pub fn extent(&self) -> usize {
        self.cache.pool.extent().max(self.cache.window_pool.extent())
    }

    /// Takes back the step that was just planned, and keeps to this many pages for as long as any
    /// sequence can run in them.
    pub fn confine(&mut self, pages: usize) {
        while self.preempt_youngest() {}
        self.cache.pool.truncate(pages);
        self.cache.window_pool.truncate(pages);
    }

    /// Takes sequences out. Their full pages stay in the cache until the room is needed.
    pub fn remove(&mut self, is_over: impl Fn(&J) -> bool) -> Vec<J> {
        let mut over: Vec<_> = self.running.extract_if(.., |one| is_over(&one.job)).collect();
        over.iter_mut().for_each(|sequence| sequence.release(&mut self.cache));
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
        if self.running.is_empty() {
            self.cache.restore_capacity();
            self.admit();
        }
        // Embeddings and answers have different programs, so they take turns.
        let mut outputs = self.running.iter().map(|sequence| sequence.output);
        let output =
            outputs.clone().find(|&output| output != self.last_output).or(outputs.next())?;
        self.last_output = output;
        let restore =
            |one: &mut Sequence<J>| Some(StateCopy { from: one.source.take()?, to: one.seat });
        let restores = self.running.iter_mut().filter_map(restore).collect();
        let mut step = Step { restores, ..Step::new(output) };
        for chunk in self.chunks(output) {
            let (sequence, rules) = (&self.running[chunk.index], &self.cache.rules);
            step.push(chunk, sequence, rules, 0);
            let backup = StateCopy { from: sequence.seat, to: rules.backup(step.backups.len()) };
            step.backups.extend((chunk.drafts > 0 && rules.replays()).then_some(backup));
        }
        Some(step)
    }

    /// A step that computes all of a running sequence again, with no pool.
    pub fn plan_without_cache(&self, index: usize) -> Step {
        let Sequence { ref tokens, output, seat, .. } = self.running[index];
        let (mut whole, len) = (Sequence::new(tokens.clone(), output, 0, ()), tokens.len());
        whole.seat = seat;
        let mut step = Step::new(output);
        let rules = Rules { pages: None, window: None, ..self.cache.rules };
        step.push(Chunk { index, start: 0, len, rows: len, drafts: 0 }, &whole, &rules, 0);
        // Only a causal model has a cache to do without.
        step.slots.iter_mut().for_each(|slot| slot.sees[1] = slot.position + 1);
        step
    }

    /// Notes that a step has run, once its sequences have their new tokens. Returns the copies that
    /// undo rejected drafts, and the snapshots to take, in order.
    pub fn advance(&mut self, step: &Step) -> [Vec<StateCopy>; 2] {
        let (mut rewinds, mut snapshots) = (Vec::new(), Vec::new());
        for chunk in &step.chunks {
            let sequence = &mut self.running[chunk.index];
            let seat = sequence.seat;
            let len = if chunk.drafts > 0 { sequence.pending() - 1 } else { chunk.len };
            match step.backups.iter().find(|backup| backup.from == seat) {
                Some(backup) if len < chunk.len => {
                    rewinds.push(StateCopy { from: backup.to, to: seat })
                }
                _ => {
                    let row = sequence.advance(len, chunk.rows > 0, &mut self.cache);
                    snapshots.extend(row.map(|to| StateCopy { from: seat, to }));
                }
            }
        }
        [rewinds, snapshots]
    }

    /// Preempts the youngest until the others have their pages. So the oldest always gets on.
    fn make_room(&mut self) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.grow(&mut self.cache) {
                index += 1;
            } else {
                self.preempt_youngest();
            }
        }
    }

    /// Tells whether there was one.
    fn preempt_youngest(&mut self) -> bool {
        let Some(mut youngest) = self.running.pop() else { return false };
        youngest.release(&mut self.cache);
        self.waiting.push_front(youngest);
        self.preemptions += 1;
        true
    }

    /// Starts a sequence only when a step has room for it: by then, more of it may be cached.
    fn admit(&mut self) {
        let Rules { parallel, batch, .. } = self.cache.rules;
        while self.running.len() < parallel
            && self.running.iter().map(Sequence::pending).sum::<usize>() < batch
            && let Some(next) = self.waiting.front_mut()
            && next.place(&mut self.cache)
        {
            while self.running.iter().any(|other| other.seat == next.seat) {
                next.seat = (next.seat + 1) % parallel;
            }
            self.running.extend(self.waiting.pop_front());
        }
    }

    /// Each sequence that decodes gets its token, and prompts share the rest, the oldest first.
    fn chunks(&self, output: Output) -> Vec<Chunk> {
        let rules @ Rules { batch, pages, .. } = &self.cache.rules;
        let members = || self.running.iter().enumerate().filter(|(_, one)| one.output == output);
        let ready = || members().map(|(_, one)| one.ready(rules));
        let decoding = ready().filter(|&len| len == 1).count();
        let mut budget = ready().sum::<usize>().min(*batch);
        let drafts: usize = members().map(|(_, one)| one.drafts.tokens.len()).sum();
        let takes_drafts = budget + drafts <= rules.drafting_batch;
        let is_close = |size| (budget..=budget + MAX_PADDING).contains(&size);
        let has_images =
            members().any(|(_, one)| one.images.are_in(one.computed..one.tokens.len()));
        if rules.avoids_padding && !has_images && !step_sizes(*batch).any(is_close) {
            budget = step_sizes(*batch).filter(|&size| size < budget).fold(decoding, usize::max);
        }
        let mut left = budget - decoding;
        let chunks = members().map(|(index, sequence)| {
            let (ready, start) = (sequence.ready(rules), sequence.computed);
            let len = match ready {
                1 => 1,
                _ if pages.is_none() && ready > left => 0,
                _ if rules.sees_whole_images => {
                    sequence.images.boundary(start + ready.min(left)).saturating_sub(start)
                }
                _ => ready.min(left),
            };
            left -= if ready == 1 { 0 } else { len };
            let is_last = len == sequence.pending();
            let drafts = if takes_drafts && is_last { sequence.drafts.tokens.len() } else { 0 };
            let rows = if output == Output::Hidden { len } else { usize::from(is_last) + drafts };
            Chunk { index, start, len: len + drafts, rows, drafts }
        });
        let mut chunks: Vec<_> = chunks.filter(|chunk| chunk.len > 0).collect();
        chunks.sort_by_key(|chunk| chunk.len > 1);
        chunks
    }
}
