//! A request that was accepted: it turns its rows into events, and sends them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::chooser::Chooser;
use super::request::{Event, Request};
use super::scheduler::Sequence;
use crate::llm::constraint::Constraint;
use crate::llm::embed::Mean;
use crate::llm::ending::Ending;
use crate::llm::model::Model;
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
    /// The events that are still to be sent.
    pub events: Vec<Event>,
}

impl Job {
    /// Checks a request.
    pub fn accept(
        model: &Model,
        context: usize,
        mut request: Request,
        constraint: Option<Box<dyn Constraint>>,
        listener: Box<dyn FnMut(Event) + Send>,
    ) -> Result<Sequence<Self>> {
        let (tokens, output, tenant) =
            (std::mem::take(&mut request.tokens), request.output, request.tenant);
        model.check_tokens(tokens.iter().copied())?;
        if tokens.len() > context {
            return Err(Error::ContextFull { tokens: tokens.len(), context });
        }
        let (task, ending) = if output == Output::Hidden {
            (Task::Embed(Mean::new(model, tokens.len())?), None)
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
        let job = Self { task, listener, cancelled: Arc::default(), has_started: false, events };
        Ok(Sequence::new(tokens, output, tenant, job))
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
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
    /// Takes the rows of the tokens that were just computed, and tells whether they were finite.
    pub fn read(&mut self, rows: &mut [f32], model: &Model, context: usize) -> bool {
        let (computed, Job { task, events, .. }) = (self.computed(), &mut self.job);
        match task {
            Task::Embed(mean) => {
                let vectors = rows.chunks(model.sizes.width);
                (computed - vectors.len()..).zip(vectors).for_each(|(at, row)| mean.add(at, row));
                if computed == self.tokens.len() {
                    let Some(embedding) = mean.embedding(model) else { return false };
                    events.extend([Event::Embedding(embedding), Event::Finished(Ending::EndToken)]);
                }
            }
            Task::Generate(_) if rows.is_empty() => {}
            // The last norm spreads a bad value over the whole row.
            Task::Generate(_) if !rows[0].is_finite() => return false,
            Task::Generate(chooser) => {
                model.suppressed.iter().for_each(|&token| rows[token] = f32::NEG_INFINITY);
                match chooser.choose(rows, &self.tokens) {
                    Ok((token, event)) => {
                        self.tokens.push(token);
                        events.push(event);
                        events.extend(chooser.ending(&self.tokens, context).map(Event::Finished));
                    }
                    Err(error) => events.push(Event::Failed(error)),
                }
            }
        }
        true
    }
}
