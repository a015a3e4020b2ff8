//! The engine's thread: it takes requests in, runs steps, and sends events.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, TryRecvError};

use rayon::prelude::*;

use super::job::Job;
use super::options::EngineOptions;
use super::request::Event;
use super::runner::Runner;
use super::scheduler::{Rules, Scheduler, Sequence, Step};
use super::status::{SharedStatus, copy_of};
use crate::llm::not_finite;
use crate::llm::placement::Placement;
use crate::llm::step::{Output, PAGE, Rows, StepShape};
use crate::{Error, Result};

pub(super) struct Worker {
    placement: Placement,
    runner: Runner,
    scheduler: Scheduler<Job>,
    status: SharedStatus,
    /// Why results are not finite. Finding out reads all weights, so it is done once.
    not_finite: Option<Error>,
}

impl Worker {
    pub fn new(
        placement: Placement,
        options: &EngineOptions,
        status: SharedStatus,
    ) -> Result<Self> {
        let Placement { model, cache, buckets, .. } = &placement;
        let runner = Runner::new(placement.clone(), options)?;
        let scheduler = Scheduler::new(Rules {
            parallel: cache.sequences,
            batch: buckets.batch,
            pages: cache.pages,
            window: model.findings.window.zip(cache.window_pages),
            snapshots: cache.snapshots,
            short_rope_context: model.findings.short_rope_context,
        });
        status.lock().stats.cache_tokens = cache.pages.unwrap_or(0) * PAGE;
        let mut worker = Self { placement, runner, scheduler, status, not_finite: None };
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
        let grown = self.runner.grow(wanted);
        let Err(Error::OutOfMemory(cause)) = grown else { return grown.map(|()| true) };
        self.runner.grow(pages)?;
        self.scheduler.confine(pages);
        let tokens = pages * PAGE;
        for sequence in self.scheduler.waiting.iter_mut().filter(|one| one.tokens.len() > tokens) {
            let message = format!("the cache cannot grow beyond {tokens} tokens: {cause}");
            sequence.job.fail(Error::OutOfMemory(message));
        }
        Ok(false)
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
        let shape =
            self.runner.shape(step.slots.len(), step.output, self.placement.buckets.is_cached);
        let shape = shape.expect("the largest program takes a whole batch");
        // Waking a client takes time, so it is done while the device works, if that is soon.
        if !self.runner.starts_at_once(shape) {
            self.send_events();
        }
        self.runner.copy_states(&step.restores)?;
        self.runner.start(step, shape)?;
        self.send_events();
        let snapshots = self.scheduler.advance(step);
        match step.output {
            Output::Logits => self.choose(step, shape)?,
            Output::Hidden => self.embed(step, shape)?,
        }
        self.status.lock().stats.steps += 1;
        self.runner.copy_states(&snapshots)
    }

    /// Gives a token to each sequence that has reached its end.
    fn choose(&mut self, step: &Step, shape: StepShape) -> Result<()> {
        let (running, context) = (&mut self.scheduler.running, self.placement.context());
        // Each running sequence's row of the logits.
        let (mut rows, mut count) = (vec![None; running.len()], 0);
        for chunk in &step.chunks {
            count += if shape.rows == Rows::All { chunk.len } else { chunk.rows };
            rows[chunk.index] = (chunk.rows > 0).then(|| count - 1);
        }

        // Only a constraint's work is worth waking other threads for.
        let least = if running.iter().any(Sequence::is_constrained) { 1 } else { usize::MAX };
        let asked = running.par_iter_mut().zip(&rows).with_min_len(least);
        let asked = asked.filter_map(|(sequence, &row)| {
            Some((row?, sequence.consult(|chooser, tokens| chooser.order(tokens))?))
        });
        let mut orders = vec![None; count];
        asked.collect::<Vec<_>>().into_iter().for_each(|(row, order)| orders[row] = order);
        let mut drawn = self.runner.draw(shape, &mut orders)?;

        let mut on_host = Vec::new();
        for (sequence, row) in running.iter_mut().zip(rows) {
            let Some(row) = row.filter(|_| !sequence.job.has_ended()) else { continue };
            if let Some(drawn) = drawn[row].take() {
                sequence.extend(context, |chooser, _| chooser.take(drawn));
                continue;
            }
            let logits = self.runner.logits(row)?;
            // The last norm spreads a bad value over the whole row.
            if logits[0].is_finite() {
                on_host.push((sequence, logits));
            } else {
                sequence.job.fail(explain(&mut self.not_finite, &self.placement));
            }
        }
        on_host.into_par_iter().for_each(|(sequence, logits)| {
            sequence.extend(context, |chooser, tokens| chooser.draw(&logits, tokens));
        });
        Ok(())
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
            let unrounded =
                self.runner.shape(len, Output::Hidden, false).filter(|_| shape.is_cached);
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

    /// A request that was just preempted may have some too.
    fn send_events(&mut self) {
        let Scheduler { running, waiting, .. } = &mut self.scheduler;
        let preempted = waiting.iter_mut().take_while(|one| one.job.has_started);
        send_events(running.iter_mut().chain(preempted).map(|one| &mut one.job), &self.status);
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
