//! A request that was accepted: it turns its rows into events, and sends them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::chooser::Chooser;
use super::draw::Drawn;
use super::images::Images;
use super::request::{Event, Request};
use super::scheduler::Sequence;
use super::speculation::Speculation;
use crate::llm::constraint::Constraint;
use crate::llm::embed::Mean;
use crate::llm::ending::Ending;
use crate::llm::model::Model;
use crate::llm::placement::Placement;
use crate::llm::step::Output;
use crate::{Error, Result};

enum Task {
    Generate(Box<Chooser>),
    Embed(Mean),
}

pub(super) struct Job {
    task: Task,
    listener: Box<dyn FnMut(Event) + Send>,
    pub cancelled: Arc<AtomicBool>,
    pub has_started: bool,
    pub speculation: Speculation,
    /// The events that are still to be sent.
    pub events: Vec<Event>,
}

impl Job {
    /// Checks a request.
    pub fn accept(
        placement: &Placement,
        mut request: Request,
        constraint: Option<Box<dyn Constraint>>,
        listener: Box<dyn FnMut(Event) + Send>,
    ) -> Result<Sequence<Self>> {
        let (model, context) = (&placement.model, placement.context());
        let (tokens, output, tenant) =
            (std::mem::take(&mut request.tokens), request.output, request.tenant);
        model.check_tokens(tokens.iter().copied())?;
        if tokens.len() > context {
            return Err(Error::ContextFull { tokens: tokens.len(), context });
        }
        let images = Images::new(std::mem::take(&mut request.images), tokens.len(), placement)?;
        let (task, ending) = if output == Output::Hidden {
            (Task::Embed(Mean::new(model, tokens.len(), request.ranks)?), None)
        } else {
            model.check_gives_logits()?;
            if tokens.is_empty() {
                return Err(Error::Invalid(
                    "there is no token to continue from: the prompt is empty".into(),
                ));
            }
            let chooser = Chooser::new(model, request, constraint)?;
            let ending = chooser.ending(&tokens, context);
            (Task::Generate(Box::new(chooser)), ending)
        };
        let at_once = |ending| vec![Event::Started { cached_tokens: 0 }, Event::Finished(ending)];
        let events = ending.map(at_once).unwrap_or_default();
        let (cancelled, has_started, speculation) = Default::default();
        let job = Self { task, listener, cancelled, has_started, speculation, events };
        let mut sequence = Sequence::new(tokens, output, tenant, job);
        sequence.images = images;
        Ok(sequence)
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
    }

    pub fn fail(&mut self, error: Error) {
        self.events.push(Event::Failed(error));
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.events.last(), Some(Event::Finished(_) | Event::Failed(_)))
    }

    /// A listener that panics cancels its own request.
    pub fn send_events(&mut self) {
        for event in std::mem::take(&mut self.events) {
            if !self.is_cancelled()
                && catch_unwind(AssertUnwindSafe(|| (self.listener)(event))).is_err()
            {
                self.cancelled.store(true, Ordering::Relaxed);
            }
        }
    }
}

impl Sequence<Job> {
    pub fn chooser(&self) -> Option<&Chooser> {
        let Task::Generate(chooser) = &self.job.task else { return None };
        Some(chooser)
    }

    /// Whether its request goes on, and each of its tokens after the first `len` was a draft.
    pub fn follows_drafts(&self, len: usize) -> bool {
        !self.job.has_ended() && self.drafts.tokens.starts_with(&self.tokens[len..])
    }

    /// Calls the chooser with the tokens so far. An error ends the request.
    pub fn consult<T>(
        &mut self,
        call: impl FnOnce(&mut Chooser, &[u32]) -> Result<T>,
    ) -> Option<T> {
        let Task::Generate(chooser) = &mut self.job.task else { return None };
        call(chooser, &self.tokens).map_err(|error| self.job.fail(error)).ok()
    }

    /// Appends the token that `choose` gives.
    pub fn extend(
        &mut self,
        context: usize,
        choose: impl FnOnce(&mut Chooser, &[u32]) -> Result<Drawn>,
    ) {
        let Some(Drawn { token, logprob, top }) = self.consult(choose) else { return };
        self.tokens.push(token);
        let ending = self.consult(|chooser, tokens| Ok(chooser.ending(tokens, context))).flatten();
        self.job.events.push(Event::Token { id: token, logprob, top });
        self.job.events.extend(ending.map(Event::Finished));
    }

    /// Takes the vectors of the tokens that were just computed, and tells whether they were finite.
    pub fn embed(&mut self, rows: &[f32], model: &Model) -> bool {
        let (computed, Job { task, events, .. }) = (self.computed(), &mut self.job);
        let Task::Embed(mean) = task else { return true };
        let vectors = rows.chunks(model.sizes.width);
        (computed - vectors.len()..).zip(vectors).for_each(|(at, row)| mean.add(at, row));
        if computed == self.tokens.len() {
            let Some(values) = mean.result(model) else { return false };
            let result =
                if mean.ranks { Event::Score(values[0]) } else { Event::Embedding(values) };
            events.extend([result, Event::Finished(Ending::EndToken)]);
        }
        true
    }
}
