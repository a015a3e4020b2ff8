//! The engine's thread: it takes requests in, runs steps, and sends events.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, TryRecvError};

use rayon::prelude::*;

use super::job::Job;
use super::layout;
use super::request::Event;
use super::scheduler::{Rules, Scheduler, Sequence, StateCopy, Step};
use super::status::{SharedStatus, copy_of};
use crate::llm::not_finite;
use crate::llm::placement::Placement;
use crate::llm::programs::Programs;
use crate::llm::step::{PAGE, Rows, StepShape, port};
use crate::{Error, Program, Result};

pub(super) struct Worker {
    placement: Placement,
    programs: Programs,
    shapes: Vec<StepShape>,
    /// Only a recurrent model has it.
    state_copy: Option<Program>,
    scheduler: Scheduler<Job>,
    status: SharedStatus,
    /// Why results are not finite. Finding out reads all weights, so it is done once.
    not_finite: Option<Error>,
}

impl Worker {
    /// Loads the model, and compiles every program.
    pub fn new(placement: Placement, status: SharedStatus, compiles_ahead: bool) -> Result<Self> {
        let Placement { model, cache, buckets, .. } = &placement;
        let shapes = layout::shapes(&placement);
        let mut programs = Programs::new(placement.clone(), placement.load_weights()?)?;
        if compiles_ahead {
            placement.prepare_shapes(&shapes)?;
            programs.compile_all(&shapes)?;
        }
        let state_copy = model.is_recurrent().then(|| programs.compile_state_copy()).transpose()?;
        let scheduler = Scheduler::new(Rules {
            parallel: cache.sequences,
            batch: buckets.batch,
            pages: cache.pages,
            snapshots: cache.snapshots,
            short_rope_context: model.findings.short_rope_context,
        });
        status.lock().stats.cache_tokens = cache.pages.unwrap_or(0) * PAGE;
        Ok(Self { placement, programs, shapes, state_copy, scheduler, status, not_finite: None })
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
            self.report();
            if let Some(step) = self.scheduler.plan() {
                self.announce();
                self.compute(&step)?;
                self.report();
            }
        }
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
            sequence.job.send_events();
        }
    }

    fn compute(&mut self, step: &Step) -> Result<()> {
        let fits =
            |shape: &&StepShape| shape.output == step.output && shape.tokens >= step.slots.len();
        let shape =
            *self.shapes.iter().find(fits).expect("the largest program takes a whole batch");
        let row_len = self.programs.row_len(step.output);
        copy_states(&mut self.state_copy, &step.restores)?;
        let mut rest = self.programs.run_step(&step.slots, &step.table, shape)?;
        copy_states(&mut self.state_copy, &self.scheduler.advance(step))?;

        let mut rows: Vec<_> = self.scheduler.running.iter().map(|_| None).collect();
        for chunk in &step.chunks {
            let given = if shape.rows == Rows::All { chunk.len } else { chunk.rows };
            let (own, later) = rest.split_at_mut(given * row_len);
            rows[chunk.index] = Some(&mut own[(given - chunk.rows) * row_len..]);
            rest = later;
        }
        let (model, context) = (&self.placement.model, self.placement.context());
        let not_finite: Vec<_> = (self.scheduler.running.par_iter_mut().zip(rows))
            .filter_map(|(sequence, rows)| {
                (!sequence.read(rows?, model, context)).then_some(sequence)
            })
            .collect();
        for sequence in not_finite {
            let error =
                self.not_finite.get_or_insert_with(|| not_finite::explain(&self.placement, None));
            sequence.job.events.push(Event::Failed(copy_of(error)));
        }
        self.status.lock().stats.steps += 1;
        Ok(())
    }

    fn fail_all(&mut self, error: &Error) {
        let Scheduler { running, waiting, .. } = &mut self.scheduler;
        for sequence in running.iter_mut().chain(waiting).filter(|one| !one.job.has_ended()) {
            sequence.job.events.push(Event::Failed(copy_of(error)));
        }
        self.report();
    }

    /// Removes the requests that are over, and sends the events. The status is updated first, so
    /// that whoever hears of an end finds its place free.
    fn report(&mut self) {
        let mut over = self.scheduler.remove(|job| job.has_ended() || job.is_cancelled());
        let Scheduler { running, pool, preemptions, .. } = &mut self.scheduler;
        let mut status = self.status.lock();
        status.open -= over.len();
        let stats = &mut status.stats;
        (stats.running, stats.preemptions) = (running.len(), *preemptions);
        stats.used_cache_tokens = pool.held() * PAGE;
        stats.cancelled += over.iter().filter(|job| !job.has_ended()).count() as u64;
        let jobs: Vec<_> = running.iter_mut().map(|one| &mut one.job).chain(&mut over).collect();
        for event in jobs.iter().flat_map(|job| &job.events) {
            stats.generated_tokens += u64::from(matches!(event, Event::Token { .. }));
            stats.failed += u64::from(matches!(event, Event::Failed(_)));
        }
        drop(status);
        jobs.into_iter().for_each(Job::send_events);
    }
}

fn copy_states(program: &mut Option<Program>, copies: &[StateCopy]) -> Result<()> {
    let Some(program) = program else { return Ok(()) };
    copies.iter().try_for_each(|copy| {
        program.set(port::FROM, &[copy.from as i32])?;
        program.set(port::TO, &[copy.to as i32])?;
        program.compute()
    })
}
