//! The engine's thread: it takes requests in, runs steps, and sends events.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, TryRecvError};

use rayon::prelude::*;

use super::drafter::Drafter;
use super::job::Job;
use super::layout::Layout;
use super::options::EngineOptions;
use super::request::Event;
use super::runner::Runner;
use super::scheduler::{Scheduler, Sequence, Step};
use super::speculation::{Costs, Room};
use super::status::{SharedStatus, copy_of};
use super::tasks::Purpose;
use crate::llm::not_finite;
use crate::llm::placement::Placement;
use crate::llm::step::{Mtp, Output, PAGE, Rows, StepShape};
use crate::{Error, Result};

pub(super) struct Worker {
    placement: Placement,
    runner: Runner,
    drafter: Option<Drafter>,
    costs: Costs,
    looks_up: bool,
    scheduler: Scheduler<Job>,
    status: SharedStatus,
    /// Why results are not finite. Finding out reads all weights, so it is done once.
    not_finite: Option<Error>,
}

impl Worker {
    pub fn new(layout: Layout, options: &EngineOptions, status: SharedStatus) -> Result<Self> {
        let Layout { target: placement, drafter, rules } = layout;
        let costs = Costs::new(&placement, drafter.as_ref(), rules.replays());
        let costs = if options.always_drafts { costs.ignored() } else { costs };
        let runner = Runner::of_target(placement.clone(), options, drafter.is_some())?;
        let drafter = drafter.map(|it| Runner::of_drafter(it, options, &runner)).transpose()?;
        status.lock().stats.cache_tokens = rules.pages.unwrap_or(0) * PAGE;
        let mut worker = Self {
            drafter: drafter.map(|it| Drafter::new(it, rules, placement.model.vocabulary())),
            looks_up: options.uses_lookup,
            scheduler: Scheduler::new(rules),
            not_finite: None,
            placement,
            runner,
            costs,
            status,
        };
        worker.retire();
        Ok(worker)
    }

    /// Returns when the engine is dropped.
    pub fn run(mut self, inbox: &Receiver<Sequence<Job>>) {
        let served = catch_unwind(AssertUnwindSafe(|| self.serve(inbox)));
        let panicked = |_| Err(Error::Internal("the engine's thread panicked".to_owned()));
        let error = served.unwrap_or_else(panicked).err().unwrap_or(Error::Cancelled);
        self.status.lock().failure = Some(copy_of(&error));
        self.fail_all(&error);
        // These were accepted just before the failure showed.
        for sequence in inbox {
            self.scheduler.waiting.push_back(sequence);
            self.fail_all(&error);
        }
    }

    fn serve(&mut self, inbox: &Receiver<Sequence<Job>>) -> Result<()> {
        loop {
            if self.scheduler.is_idle() {
                self.scheduler.waiting.extend(inbox.recv());
            }
            loop {
                match inbox.try_recv() {
                    Ok(sequence) => self.scheduler.waiting.push_back(sequence),
                    Err(TryRecvError::Empty) => break,
                    Err(TryRecvError::Disconnected) => return Ok(()),
                }
            }
            self.retire();
            if let Some(step) = self.scheduler.plan()
                && self.grow()?
            {
                self.announce();
                self.compute(&step)?;
                self.retire();
            }
        }
    }

    /// Gives the pages of the planned step their memory, and tells whether it can run. If another
    /// program has taken that memory, the requests make do with the pages that they have.
    fn grow(&mut self) -> Result<bool> {
        let (wanted, pages) = (self.scheduler.extent(), self.runner.pages());
        if wanted <= pages {
            return Ok(true);
        }
        self.send_events();
        let grown = self.resize(wanted);
        let Err(Error::OutOfMemory(cause)) = grown else { return grown.map(|()| true) };
        self.resize(pages)?;
        self.scheduler.confine(pages);
        let tokens = pages * PAGE;
        for sequence in self.scheduler.waiting.iter_mut().filter(|one| one.tokens.len() > tokens) {
            let message = format!("the cache cannot grow beyond {tokens} tokens: {cause}");
            sequence.job.fail(Error::OutOfMemory(message));
        }
        Ok(false)
    }

    fn resize(&mut self, pages: usize) -> Result<()> {
        self.runner.grow(pages)?;
        self.drafter.iter_mut().try_for_each(|drafter| drafter.runner.grow(pages))
    }

    /// Tells the requests that run for the first time.
    fn announce(&mut self) {
        for sequence in self.scheduler.running.iter_mut().filter(|one| !one.job.has_started) {
            let cached_tokens = sequence.computed();
            let mut status = self.status.lock();
            status.stats.prompt_tokens += sequence.tokens.len() as u64;
            status.stats.cached_tokens += cached_tokens as u64;
            drop(status);
            sequence.job.has_started = true;
            sequence.job.events.push(Event::Started { cached_tokens });
        }
    }

    fn compute(&mut self, step: &Step) -> Result<()> {
        let purpose = match step.output {
            Output::Hidden => Purpose::Embedding,
            Output::Logits if step.images.is_empty() => Purpose::Text,
            Output::Logits => Purpose::Images,
        };
        let shape = self.runner.shape(step.slots.len(), purpose);
        let shape = shape.expect("the largest program takes a whole batch");
        // Waking a client takes time, so it is done while the device works, if that is soon.
        let is_quick = self.runner.starts_at_once(shape);
        if !is_quick {
            self.send_events();
        }
        self.runner.copy_states(&step.restores)?;
        self.drafter.iter_mut().try_for_each(|it| it.runner.copy_states(&step.restores))?;
        self.runner.copy_states(&step.backups)?;
        self.runner.start(step, shape)?;
        self.send_events();
        self.status.lock().stats.steps += 1;
        if step.output == Output::Hidden {
            self.scheduler.advance(step);
            return self.embed(step, shape);
        }

        self.choose(step, shape)?;
        if !is_quick {
            self.send_events();
        }
        let [rewinds, snapshots] = self.scheduler.advance(step);
        self.runner.copy_states(&rewinds)?;
        self.runner.copy_states(&snapshots)?;
        let counts = self.plan_drafts(step);
        let Some(drafter) = &mut self.drafter else { return Ok(()) };
        let hidden = if shape.mtp == Mtp::Feeds { self.runner.hidden(shape)? } else { Vec::new() };
        drafter.follow(&mut self.scheduler.running, (step, &hidden), &snapshots, &counts)
    }

    /// Gives a token to each sequence that has reached its end, and another for as long as that
    /// token was its draft. Drafts never change a draw, so they cannot change its distribution.
    fn choose(&mut self, step: &Step, shape: StepShape) -> Result<()> {
        let running = &self.scheduler.running;
        let lens: Vec<_> = running.iter().map(|sequence| sequence.tokens.len()).collect();
        let mut rows = vec![0..0; running.len()];
        step.rows(shape.rows == Rows::All).for_each(|(chunk, own)| rows[chunk.index] = own);
        self.draw(shape, &mut rows, &lens)?;
        while rows.iter().any(|own| !own.is_empty()) {
            self.draw(shape, &mut rows, &lens)?;
        }

        let stats = &mut self.status.lock().stats;
        for chunk in step.chunks.iter().filter(|chunk| chunk.drafts > 0) {
            let Sequence { tokens, drafts, .. } = &self.scheduler.running[chunk.index];
            let pairs = tokens[lens[chunk.index]..].iter().zip(&drafts.tokens);
            stats.accepted_tokens += pairs.filter(|(token, draft)| token == draft).count() as u64;
            stats.drafted_tokens += chunk.drafts as u64;
        }
        Ok(())
    }

    /// Takes at least one from each running sequence's `rows` of the logits, and leaves those that
    /// are still to be drawn from. `lens` are the sequences' lengths before the step.
    fn draw(&mut self, shape: StepShape, rows: &mut [Range<usize>], lens: &[usize]) -> Result<()> {
        let (running, context) = (&mut self.scheduler.running, self.placement.context());
        // Only a constraint's work is worth waking other threads for.
        let is_constrained =
            running.iter().filter_map(Sequence::chooser).any(|it| it.is_constrained());
        let asked = running.par_iter_mut().zip(&*rows).with_min_len(if is_constrained {
            1
        } else {
            usize::MAX
        });
        let asked = asked.filter(|(_, own)| !own.is_empty()).filter_map(|(sequence, own)| {
            Some(own.clone().zip(sequence.consult(|it, tokens| it.orders(tokens, own.len()))?))
        });
        let mut orders = vec![None; shape.output_rows()];
        for (row, order) in asked.collect::<Vec<_>>().into_iter().flatten() {
            orders[row] = Some(order);
        }
        let mut drawn = self.runner.draw(shape, &mut orders)?;

        let mut on_host = Vec::new();
        for ((sequence, own), &len) in running.iter_mut().zip(&mut *rows).zip(lens) {
            let first = own.start;
            while own.start < own.end
                && sequence.follows_drafts(len)
                && let Some(drawn) = drawn[own.start].take()
            {
                sequence.extend(context, |chooser, _| chooser.take(drawn));
                own.start += 1;
            }
            if own.start == first
                && sequence.follows_drafts(len)
                && let Some(row) = own.next()
            {
                let logits = self.runner.logits(row)?;
                // The last norm spreads a bad value over the whole row.
                if logits[0].is_finite() {
                    on_host.push((sequence, logits));
                } else {
                    sequence.job.fail(explain(&mut self.not_finite, &self.placement));
                }
            }
        }
        on_host.into_par_iter().for_each(|(sequence, logits)| {
            sequence.extend(context, |chooser, tokens| chooser.draw(&logits, tokens));
        });
        for ((sequence, own), &len) in running.iter().zip(rows).zip(lens) {
            own.end = if sequence.follows_drafts(len) { own.end } else { own.start };
        }
        Ok(())
    }

    /// Sets the drafts that lookups give, and returns how many the drafter is to make for each
    /// running sequence.
    fn plan_drafts(&mut self, step: &Step) -> Vec<usize> {
        let (rules, running) = (self.scheduler.rules(), &mut self.scheduler.running);
        let (sequences, mut counts) = (running.len(), vec![0; running.len()]);
        let has_prompt =
            running.iter().map(Sequence::pending).sum::<usize>() > rules.drafting_batch;
        let share = if has_prompt { 0 } else { rules.drafting_batch / sequences };
        for chunk in &step.chunks {
            let sequence = &mut running[chunk.index];
            sequence.drafts.tokens.clear();
            if chunk.rows == 0 || sequence.job.has_ended() {
                continue;
            }
            let pending = sequence.pending();
            let wanted = sequence.chooser().map_or(0, |chooser| chooser.tokens_left() - 1);
            let drafts =
                sequence.room_for_drafts(&rules).min(wanted).min(share.saturating_sub(pending));
            let room = Room { sequences, pending, drafts };
            (sequence.drafts.tokens, counts[chunk.index]) =
                sequence.job.speculation.plan(&sequence.tokens, room, &self.costs, self.looks_up);
        }
        counts
    }

    fn embed(&mut self, step: &Step, shape: StepShape) -> Result<()> {
        let (model, vectors) = (&self.placement.model, self.runner.hidden(shape)?);
        let mut rest = &vectors[..];
        for chunk in &step.chunks {
            let own;
            (own, rest) = rest.split_at(chunk.len * model.sizes.width);
            let sequence = &mut self.scheduler.running[chunk.index];
            if sequence.embed(own, model) {
                continue;
            }
            // Keys or values may have overflowed the cache, which a short text can do without.
            let len = sequence.tokens.len();
            let unrounded = self.runner.shape(len, Purpose::UncachedEmbedding);
            if let Some(shape) = unrounded {
                self.runner.start(&self.scheduler.plan_without_cache(chunk.index), shape)?;
                let vectors = &self.runner.hidden(shape)?[..len * model.sizes.width];
                if self.scheduler.running[chunk.index].embed(vectors, model) {
                    continue;
                }
            }
            let error = explain(&mut self.not_finite, &self.placement);
            self.scheduler.running[chunk.index].job.fail(error);
        }
        Ok(())
    }

    fn fail_all(&mut self, error: &Error) {
        let Scheduler { running, waiting, .. } = &mut self.scheduler;
        for sequence in running.iter_mut().chain(waiting).filter(|one| !one.job.has_ended()) {
            sequence.job.fail(copy_of(error));
        }
        self.retire();
    }

    /// Removes the requests that are over, and sends their last events. The status is updated
    /// first, so that whoever hears of an end finds its place free.
    fn retire(&mut self) {
        let mut over = self.scheduler.remove(|job| job.has_ended() || job.is_cancelled());
        let mut status = self.status.lock();
        status.open -= over.len();
        let stats = &mut status.stats;
        stats.running = self.scheduler.running.len();
        stats.preemptions = self.scheduler.preemptions;
        stats.used_cache_tokens = self.scheduler.held_pages() * PAGE;
        stats.allocated_cache_tokens = self.runner.pages() * PAGE;
        stats.cancelled += over.iter().filter(|job| !job.has_ended()).count() as u64;
        drop(status);
        send_events(over.iter_mut(), &self.status);
    }

    /// Of the requests that go on. One that was just preempted may have some too.
    fn send_events(&mut self) {
        let Scheduler { running, waiting, .. } = &mut self.scheduler;
        let preempted = waiting.iter_mut().take_while(|one| one.job.has_started);
        let jobs = running.iter_mut().chain(preempted).map(|one| &mut one.job);
        send_events(jobs.filter(|job| !job.has_ended()), &self.status);
    }
}

fn send_events<'a>(jobs: impl Iterator<Item = &'a mut Job>, status: &SharedStatus) {
    for job in jobs {
        for event in &job.events {
            let stats = &mut status.lock().stats;
            stats.generated_tokens += u64::from(matches!(event, Event::Token { .. }));
            stats.failed += u64::from(matches!(event, Event::Failed(_)));
        }
        job.send_events();
    }
}

fn explain(known: &mut Option<Error>, placement: &Placement) -> Error {
    copy_of(known.get_or_insert_with(|| not_finite::explain(placement, None)))
}
