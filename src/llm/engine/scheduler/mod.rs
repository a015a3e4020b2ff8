//! Which tokens each step computes, and in which pages. It knows no device.

mod cache;
mod sequence;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use crate::llm::step::{Output, PADDING, PAGE, Slot};
use cache::Cache;
pub(super) use cache::Rules;
pub(super) use sequence::Sequence;

/// A step with more padding than this is cut in two instead.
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
    /// In the order of the slots. Those of one token come first.
    pub chunks: Vec<Chunk>,
    pub slots: Vec<Slot>,
    /// The pages of the chunks' sequences, end to end.
    pub table: Vec<i32>,
    /// The same in the window's pool, if there is one, and each slot's cell there.
    pub window_table: Vec<i32>,
    pub window_cells: Vec<i32>,
    /// To be made before the step.
    pub restores: Vec<StateCopy>,
}

impl Step {
    pub fn new(output: Output) -> Self {
        let (chunks, slots, table, window_table, window_cells, restores) = Default::default();
        Self { output, chunks, slots, table, window_table, window_cells, restores }
    }

    /// Appends a chunk of a sequence. With no pool, its cells are the step's own.
    fn push<J>(&mut self, chunk: Chunk, sequence: &Sequence<J>, rules: &Rules) {
        let Sequence { ref tokens, ref pages, computed, seat, .. } = *sequence;
        let (is_paged, end) = (rules.pages.is_some(), computed + chunk.len);
        let first = if is_paged { self.table.len() * PAGE } else { self.slots.len() };
        let cell_in = |page: usize, position: usize| page * PAGE + position % PAGE;
        self.chunks.push(chunk);
        self.table.extend(pages[..rules.pages_for(end)].iter().map(|&page| page as i32));
        if rules.window.is_some() {
            let or_padding = |found: Option<usize>| found.map_or(PADDING, |it| it as i32);
            let cell = |position| Some(cell_in(sequence.window_page(position / PAGE)?, position));
            let pages = (0..rules.pages_for(end)).map(|at| sequence.window_page(at));
            self.window_table.extend(pages.map(or_padding));
            self.window_cells.extend((computed..end).map(cell).map(or_padding));
        }
        self.slots.extend((computed..end).map(|position| {
            let (cell, seen) = match is_paged {
                true => (cell_in(pages[position / PAGE], position), position + 1),
                false => (first + position, end),
            };
            Slot {
                token: tokens[position] as i32,
                position: position as i32,
                sequence: seat as i32,
                cell: cell as i32,
                sees: [first as i32, (first + seen) as i32],
                length: tokens.len() as i32,
                is_wanted: position + chunk.rows >= end,
            }
        }));
    }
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
            step.push(chunk, &self.running[chunk.index], &self.cache.rules);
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
        step.push(Chunk { index, len, rows: len }, &whole, &rules);
        // Only a causal model has a cache to do without.
        step.slots.iter_mut().for_each(|slot| slot.sees[1] = slot.position + 1);
        step
    }

    /// Notes that a step has run. Returns the snapshots to take, in order.
    pub fn advance(&mut self, step: &Step) -> Vec<StateCopy> {
        let copy = |chunk: &Chunk| {
            let sequence = &mut self.running[chunk.index];
            Some(StateCopy {
                to: sequence.advance(chunk.len, &mut self.cache)?,
                from: sequence.seat,
            })
        };
        step.chunks.iter().filter_map(copy).collect()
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
        let is_close = |size| (budget..=budget + MAX_PADDING).contains(&size);
        if pages.is_some() && !step_sizes(*batch).any(is_close) {
            budget = step_sizes(*batch).filter(|&size| size < budget).fold(decoding, usize::max);
        }
        let mut left = budget - decoding;
        let chunks = members().map(|(index, sequence)| {
            let ready = sequence.ready(rules);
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
        let mut chunks: Vec<_> = chunks.filter(|chunk| chunk.len > 0).collect();
        chunks.sort_by_key(|chunk| chunk.len > 1);
        chunks
    }
}
