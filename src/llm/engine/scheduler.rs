//! Which tokens each step computes, and in which pages. It knows no device.

use std::collections::VecDeque;

use super::pool::{Pool, Prefix};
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
    /// False if pages are not all that a sequence keeps.
    pub shares_prefixes: bool,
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
        self.shares_prefixes && output == Output::Logits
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
}

impl<J> Sequence<J> {
    pub fn new(tokens: Vec<u32>, output: Output, tenant: u64, job: J) -> Self {
        let (has_long_rope, pages) = (false, Vec::new());
        let prefix = Prefix::Empty { tenant, has_long_rope };
        Self { tokens, job, output, tenant, computed: 0, pages, prefix, has_long_rope, seat: 0 }
    }

    pub fn computed(&self) -> usize {
        self.computed
    }

    fn pending(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// Gives up its pages, the last first, so that a text is evicted from its end.
    fn release(&mut self, pool: &mut Pool) {
        self.pages.drain(..).rev().for_each(|page| pool.release(page));
        self.computed = 0;
    }

    /// Takes pages for all its tokens, or changes nothing. It must hold none.
    fn place(&mut self, pool: &mut Pool, rules: &Rules) -> bool {
        let has_long_rope = rules.has_long_rope(self.tokens.len());
        let (mut prefix, mut found) =
            (Prefix::Empty { tenant: self.tenant, has_long_rope }, vec![]);
        if rules.shares(self.output) {
            // The last token is always computed, for its logits.
            for tokens in self.tokens[..self.tokens.len() - 1].as_chunks().0 {
                let Some((page, longer)) = pool.find(prefix, tokens) else { break };
                found.push(page);
                prefix = longer;
            }
        }
        let held = found.iter().filter(|&&page| pool.is_held(page)).count();
        if rules.pages_for(self.tokens.len()) - held > pool.available() {
            return false;
        }
        found.iter().for_each(|&page| pool.hold(page));
        (self.computed, self.pages) = (found.len() * PAGE, found);
        (self.prefix, self.has_long_rope) = (prefix, has_long_rope);
        self.grow(pool, rules)
    }

    /// Takes the pages that its new tokens need, and tells whether there were enough.
    fn grow(&mut self, pool: &mut Pool, rules: &Rules) -> bool {
        // With other factors, all that the cache holds of it is out of date.
        if rules.has_long_rope(self.tokens.len()) != self.has_long_rope {
            self.release(pool);
            return self.place(pool, rules);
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

pub(super) struct Step {
    pub output: Output,
    /// In the order of the slots, and of the running sequences.
    pub chunks: Vec<Chunk>,
    pub slots: Vec<Slot>,
    /// The pages of the chunks' sequences, end to end.
    pub table: Vec<i32>,
}

pub(super) struct Scheduler<J> {
    rules: Rules,
    pub pool: Pool,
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
        Self { rules, pool, running, waiting, preemptions, last_output: Output::Logits }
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
        let mut step = Step { output, chunks: self.chunks(output), slots: vec![], table: vec![] };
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

    /// Notes that a step has run, and shares the pages that it filled.
    pub fn advance(&mut self, step: &Step) {
        for chunk in &step.chunks {
            let sequence = &mut self.running[chunk.index];
            let filled = sequence.computed / PAGE..(sequence.computed + chunk.len) / PAGE;
            sequence.computed += chunk.len;
            for at in filled.filter(|_| self.rules.shares(step.output)) {
                let tokens = &sequence.tokens.as_chunks().0[at];
                (sequence.pages[at], sequence.prefix) =
                    self.pool.share(sequence.pages[at], sequence.prefix, tokens);
            }
        }
    }

    /// Preempts the youngest until the others have their pages. So the oldest always gets on.
    fn make_room(&mut self) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.grow(&mut self.pool, &self.rules) {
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
            && next.place(&mut self.pool, &self.rules)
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
        let decoding = members().filter(|(_, one)| one.pending() == 1).count();
        let mut budget = members().map(|(_, one)| one.pending()).sum::<usize>().min(batch);
        if pages.is_some() && budget.next_power_of_two().min(batch) - budget > MAX_PADDING {
            budget = (budget.next_power_of_two() / 2).max(decoding);
        }
        let mut left = budget - decoding;
        let chunks = members().map(|(index, sequence)| {
            let pending = sequence.pending();
            let len = match pending {
                1 => 1,
                _ if pages.is_none() && pending > left => 0,
                _ => pending.min(left),
            };
            left -= if pending == 1 { 0 } else { len };
            let rows = if output == Output::Hidden { len } else { usize::from(len == pending) };
            Chunk { index, len, rows }
        });
        chunks.filter(|chunk| chunk.len > 0).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;

    use super::*;

    const RULES: Rules = Rules {
        parallel: 4,
        batch: 100,
        pages: Some(6),
        shares_prefixes: true,
        short_rope_context: Some(150),
    };

    /// The job is the length at which it ends, and whether it has.
    type Job = (usize, bool);

    fn add(scheduler: &mut Scheduler<Job>, tokens: Vec<u32>, tenant: u64, more: usize) {
        let end = tokens.len() + more;
        scheduler.waiting.push_back(Sequence::new(tokens, Output::Logits, tenant, (end, false)));
    }

    fn finish(scheduler: &mut Scheduler<Job>, step: &Step) {
        scheduler.advance(step);
        for chunk in step.chunks.iter().filter(|chunk| chunk.rows > 0) {
            let sequence = &mut scheduler.running[chunk.index];
            sequence.tokens.push(0);
            sequence.job.1 = sequence.tokens.len() == sequence.job.0;
        }
        scheduler.remove(|job| job.1);
    }

    /// Runs a prompt alone, and gives the number of tokens that it computed.
    fn cost(scheduler: &mut Scheduler<Job>, token: u32) -> usize {
        add(scheduler, vec![token; 2 * PAGE + 1], 0, 1);
        let step = || scheduler.plan().inspect(|step| finish(scheduler, step));
        std::iter::from_fn(step).map(|step| step.slots.len()).sum()
    }

    #[test]
    fn the_least_recently_used_text_is_evicted_from_its_end() {
        let mut scheduler = Scheduler::new(Rules { pages: Some(6), ..RULES });
        assert_eq!(
            [1, 2, 1, 3, 1, 2].map(|text| cost(&mut scheduler, text)),
            [129, 129, 1, 129, 1, 65]
        );
    }

    #[test]
    fn decoding_goes_on_beside_a_long_prompt() {
        let mut scheduler = Scheduler::new(RULES);
        add(&mut scheduler, vec![1; 10], 0, 50);
        add(&mut scheduler, vec![2; 300], 0, 1);
        for expected in [[10, 90], [1, 99], [1, 99], [1, 12]] {
            let step = scheduler.plan().unwrap();
            assert_eq!(step.chunks.iter().map(|chunk| chunk.len).collect::<Vec<_>>(), expected);
            finish(&mut scheduler, &step);
        }
    }

    proptest! {
        /// Each cell of a mock cache holds all that real keys would depend on.
        #[test]
        fn every_token_sees_its_own_text_and_every_request_ends(
            requests in prop::collection::vec((1..250_usize, 0..250_usize, 1..130_usize, 0..2_u64), 1..10),
            parallel in 1..6_usize,
            batch in 3..300_usize,
            shares_prefixes: bool,
        ) {
            let rules = Rules { parallel, batch, shares_prefixes, ..RULES };
            let (mut scheduler, mut cells) = (Scheduler::new(rules), HashMap::new());
            for (len, fork, more, tenant) in requests {
                add(&mut scheduler, (0..len).map(|at| u32::from(at == fork)).collect(), tenant, more);
            }
            while let Some(step) = scheduler.plan() {
                prop_assert!((1..=batch).contains(&step.slots.len()));
                let owners = step.chunks.iter().flat_map(|chunk| vec![chunk.index; chunk.len]);
                let slots: Vec<_> = step.slots.iter().zip(owners).collect();
                let content = |index: usize, position: usize| {
                    let Sequence { tokens, tenant, .. } = &scheduler.running[index];
                    let fork = tokens.iter().position(|&token| token == 1).filter(|&at| at <= position);
                    (position, fork, *tenant, rules.has_long_rope(tokens.len()))
                };
                for &(slot, index) in &slots {
                    cells.insert(slot.cell as usize, content(index, slot.position as usize));
                }
                for run in slots.chunk_by(|a, b| a.0.sequence == b.0.sequence) {
                    let (slot, index) = run[run.len() - 1];
                    prop_assert!(index == run[0].1 && (slot.sequence as usize) < parallel);
                    prop_assert_eq!(slot.sees[1] - slot.sees[0], slot.position + 1);
                    for (position, at) in (slot.sees[0] as usize..slot.sees[1] as usize).enumerate() {
                        let cell = step.table[at / PAGE] as usize * PAGE + at % PAGE;
                        prop_assert_eq!(cells[&cell], content(index, position));
                    }
                }
                finish(&mut scheduler, &step);
            }
            prop_assert!(scheduler.is_idle() && scheduler.pool.held() == 0);
        }
    }
}
