//! Drafting by a second model, or by the model's own MTP layer.
//!
//! Its cache has the same pages as the target's, so it shares prefixes and is preempted with it. It
//! may lag behind a sequence, but only within one page, as a full one is offered to others. An MTP
//! layer reads each token's hidden vector together with the token after it.

use super::job::Job;
use super::runner::Runner;
use super::scheduler::{Chunk, Rules, Sequence, StateCopy, Step};
use super::tasks::Purpose;
use crate::Result;
use crate::llm::step::{Mtp, Output, PAGE, Rows, StepShape};

pub(super) struct Drafter {
    pub runner: Runner,
    rules: Rules,
    /// The length of a hidden vector that it reads: 0 unless it is an MTP layer.
    width: usize,
    /// The target's.
    vocabulary: usize,
}

impl Drafter {
    pub fn new(runner: Runner, rules: Rules, vocabulary: usize) -> Self {
        let model = &runner.placement.model;
        let width = if model.mtp == Mtp::Drafts { model.findings.hidden_len } else { 0 };
        Self { runner, rules: Rules { window: None, ..rules }, width, vocabulary }
    }

    fn shift(&self) -> usize {
        usize::from(self.width > 0)
    }

    /// Follows the target's step, whose `hidden` vectors an MTP layer needs, takes the same
    /// `snapshots`, and gives each running sequence as many drafts as `counts` asks for.
    pub fn follow(
        &mut self,
        running: &mut [Sequence<Job>],
        (step, hidden): (&Step, &[f32]),
        snapshots: &[StateCopy],
        counts: &[usize],
    ) -> Result<()> {
        let drafting = || (0..counts.len()).filter(|&index| counts[index] > 0);
        let lags = drafting().map(|index| running[index].tokens.len() - running[index].drafts.fed);
        let has_short_lags = lags.sum::<usize>() <= self.rules.drafting_batch;

        let (mut ends, mut slot) = (Vec::new(), 0);
        for chunk in &step.chunks {
            let Sequence { tokens, drafts, .. } = &mut running[chunk.index];
            // What follows a rejected draft is void, and the last token has not been computed.
            let known = chunk.tokens().end.min(tokens.len() - 1);
            if let Some(held) = drafts.hidden.len().checked_div(self.width) {
                let [start, end] =
                    [(drafts.fed + held).min(known), known].map(|at| slot + at - chunk.start);
                drafts.hidden.extend(&hidden[start * self.width..end * self.width]);
            }
            slot += chunk.len;
            let (drafts_now, fills_page) =
                (counts[chunk.index] > 0, known / PAGE > drafts.fed / PAGE);
            // Drafting feeds what is left, but too late for a snapshot.
            let is_due = if drafts_now {
                !has_short_lags || fills_page && self.rules.replays()
            } else {
                fills_page
            };
            ends.extend(
                is_due.then_some((chunk.index, known - self.shift() * usize::from(drafts_now))),
            );
        }
        self.catch_up(running, ends)?;
        self.runner.copy_states(snapshots)?;
        self.draft(running, drafting().collect(), counts)
    }

    /// Feeds each of these sequences up to its end.
    fn catch_up(&mut self, running: &mut [Sequence<Job>], ends: Vec<(usize, usize)>) -> Result<()> {
        loop {
            let mut left = self.rules.batch;
            let chunks = ends.iter().map(|&(index, end)| {
                let start = running[index].drafts.fed;
                let len = end.saturating_sub(start).min(left);
                left -= len;
                Chunk { index, start, len, rows: 0, drafts: 0 }
            });
            let chunks: Vec<_> = chunks.filter(|chunk| chunk.len > 0).collect();
            if chunks.is_empty() {
                return Ok(());
            }
            self.start(running, chunks)?;
        }
    }

    fn draft(
        &mut self,
        running: &mut [Sequence<Job>],
        mut active: Vec<usize>,
        counts: &[usize],
    ) -> Result<()> {
        let (all, mut fed) = (active.clone(), Vec::new());
        let backup = |(nth, &index): (usize, &usize)| StateCopy {
            from: running[index].seat,
            to: self.rules.backup(nth),
        };
        let backups: Vec<_> = all.iter().enumerate().map(backup).collect();
        while !active.is_empty() {
            let chunk = |&index: &usize| {
                let Sequence { tokens, drafts, .. } = &running[index];
                let end = tokens.len() + drafts.tokens.len() - self.shift();
                Chunk { index, start: drafts.fed, len: end - drafts.fed, rows: 1, drafts: 0 }
            };
            let chunks = active.iter().map(chunk).collect();
            let (step, shape) = self.start(running, chunks)?;
            active = self.draw(running, &step, shape)?;
            active.retain(|&index| running[index].drafts.tokens.len() < counts[index]);
            if fed.is_empty() {
                // Only the first pass has read tokens that are sure to stay.
                fed = all.iter().map(|&index| running[index].drafts.fed).collect();
                self.runner.copy_states(&backups)?;
            }
        }
        for (&index, fed) in all.iter().zip(fed) {
            let Sequence { drafts, job, .. } = &mut running[index];
            drafts.fed = fed;
            drafts.hidden.clear();
            job.speculation.note(&drafts.tokens);
        }
        let rewinds = backups.iter().map(|copy| StateCopy { from: copy.to, to: copy.from });
        self.runner.copy_states(&rewinds.collect::<Vec<_>>())
    }

    fn start(
        &mut self,
        running: &mut [Sequence<Job>],
        mut chunks: Vec<Chunk>,
    ) -> Result<(Step, StepShape)> {
        chunks.sort_by_key(|chunk| chunk.len > 1);
        let mut step = Step::new(Output::Logits);
        for chunk in chunks {
            let sequence = &mut running[chunk.index];
            step.push(chunk, sequence, &self.rules, self.shift());
            step.previous.extend(sequence.drafts.hidden.drain(..chunk.len * self.width));
            sequence.drafts.fed += chunk.len;
        }
        let shape = self.runner.shape(step.slots.len(), Purpose::Text);
        let shape = shape.expect("the largest program takes a whole batch");
        self.runner.start(&step, shape).map(|()| (step, shape))
    }

    /// Appends a draft to each sequence of the step, and returns those that got one.
    fn draw(
        &mut self,
        running: &mut [Sequence<Job>],
        step: &Step,
        shape: StepShape,
    ) -> Result<Vec<usize>> {
        let rows =
            step.rows(shape.rows == Rows::All).map(|(chunk, rows)| (chunk.index, rows.start));
        let rows: Vec<_> = rows.collect();
        let mut orders = vec![None; shape.output_rows()];
        for &(index, row) in &rows {
            let ahead = running[index].drafts.tokens.len();
            orders[row] = running[index].chooser().map(|chooser| chooser.draft_order(ahead));
        }
        let drawn = self.runner.draw(shape, &mut orders)?;
        let hidden = if self.width > 0 { self.runner.hidden(shape)? } else { Vec::new() };
        let append = |(index, row): (usize, usize)| {
            let token = drawn[row].as_ref()?.token;
            let drafts = &mut running[index].drafts;
            drafts.tokens.push(Some(token).filter(|&id| (id as usize) < self.vocabulary)?);
            drafts.hidden.extend(&hidden[row * self.width..][..self.width]);
            Some(index)
        };
        Ok(rows.into_iter().filter_map(append).collect())
    }
}
