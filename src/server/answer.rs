//! Runs a job on the engine, and turns its tokens into one stream of updates.

use tokio::sync::mpsc;

use super::error::{ApiError, ApiResult};
use super::job::Job;
use super::options::ServedModel;
use crate::llm::{Ending, Event, Ticket};
use crate::tokenizer::{AnswerParser, Part, ToolCall};

/// All that has been generated so far.
#[derive(Default)]
pub struct Answer {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub choices: Vec<Choice>,
}

#[derive(Clone, Default)]
pub struct Choice {
    /// Neighbouring pieces of text of one kind are joined.
    pub parts: Vec<Part>,
    pub tokens: Vec<u32>,
    pub reasoning_tokens: usize,
    pub logprobs: Vec<Logprobs>,
    pub finish: Option<Finish>,
}

#[derive(Clone, PartialEq)]
pub enum Finish {
    EndOfTurn,
    ToolCalls,
    Stop(String),
    MaxTokens,
    ContextFull,
}

/// The token that was chosen, and the likeliest ones: each with its bytes.
#[derive(Clone)]
pub struct Logprobs {
    pub chosen: (Vec<u8>, f32),
    pub top: Vec<(Vec<u8>, f32)>,
}

/// What one event of the engine adds to a choice.
#[derive(Default)]
pub struct Update {
    pub choice: usize,
    /// It is the choice's first update.
    pub starts: bool,
    pub parts: Vec<Part>,
    pub logprobs: Option<Logprobs>,
    pub finish: Option<Finish>,
}

impl Answer {
    pub fn output_tokens(&self) -> usize {
        self.choices.iter().map(|choice| choice.tokens.len()).sum()
    }

    pub fn reasoning_tokens(&self) -> usize {
        self.choices.iter().map(|choice| choice.reasoning_tokens).sum()
    }

    pub fn is_finished(&self) -> bool {
        self.choices.iter().all(|choice| choice.finish.is_some())
    }
}

impl Choice {
    pub fn calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.parts.iter().filter_map(|part| match part {
            Part::ToolCall(call) => Some(call),
            _ => None,
        })
    }

    fn append(&mut self, part: &Part) {
        match (self.parts.last_mut(), part) {
            (Some(Part::Content(text)), Part::Content(more))
            | (Some(Part::Reasoning(text)), Part::Reasoning(more)) => *text += more,
            _ => self.parts.push(part.clone()),
        }
    }
}

/// A job that the engine has accepted. Dropping it cancels the job.
pub struct Submitted {
    job: Job,
    tickets: Vec<Option<Ticket>>,
    events: mpsc::UnboundedReceiver<(usize, Event)>,
}

impl Submitted {
    pub fn new(model: &ServedModel, job: Job, tenant: u64) -> ApiResult<Self> {
        // The engine must never wait for a client. The context bounds what can pile up.
        let (sender, events) = mpsc::unbounded_channel();
        let submit = |choice| {
            let sender = sender.clone();
            let forward = move |event| drop(sender.send((choice, event)));
            let constraint = job.constraint.clone().map(|it| Box::new(it) as _);
            let request = job.request(model, choice, tenant);
            model.engine.submit_constrained(request, constraint, forward).map(Some)
        };
        let tickets = (0..job.prompts.len() * job.n).map(submit).collect::<Result<_, _>>()?;
        Ok(Self { job, tickets, events })
    }

    pub fn follow(self, model: &ServedModel) -> Updates<'_> {
        let Self { job, tickets, .. } = &self;
        let parser = match &job.chat {
            Some(chat) => model.tokenizer.answer_parser(&job.prompts[0], chat),
            None => model.tokenizer.completion_parser(),
        };
        let answer = Answer {
            prompt_tokens: job.prompts.iter().map(Vec::len).sum(),
            cached_tokens: 0,
            choices: vec![Choice::default(); tickets.len()],
        };
        let parsers = vec![parser.stop_at(&job.stop); tickets.len()];
        Updates { model, started: vec![false; tickets.len()], parsers, answer, submitted: self }
    }
}

pub struct Updates<'a> {
    model: &'a ServedModel,
    submitted: Submitted,
    parsers: Vec<AnswerParser<'a>>,
    started: Vec<bool>,
    pub answer: Answer,
}

impl Updates<'_> {
    /// The next update, which [`Self::answer`] already includes. Cancelling the call loses none.
    pub async fn next(&mut self) -> ApiResult<Option<Update>> {
        while !self.answer.is_finished() {
            let received = self.submitted.events.recv().await;
            let (choice, event) = received.ok_or_else(ApiError::engine_stopped)?;
            // The engine runs on for a step after a stop string.
            if self.answer.choices[choice].finish.is_none() {
                return self.apply(choice, event).map(Some);
            }
        }
        Ok(None)
    }

    fn apply(&mut self, index: usize, event: Event) -> ApiResult<Update> {
        let (job, tokenizer) = (&self.submitted.job, &self.model.tokenizer);
        let (parser, choice) = (&mut self.parsers[index], &mut self.answer.choices[index]);
        let starts = !std::mem::replace(&mut self.started[index], true);
        let mut update = Update { choice: index, starts, ..Update::default() };
        match event {
            Event::Started { cached_tokens, .. } if starts && index.is_multiple_of(job.n) => {
                self.answer.cached_tokens += cached_tokens;
            }
            Event::Token { id, .. } if job.end_tokens(self.model).contains(&id) => {
                choice.tokens.push(id);
            }
            Event::Token { id, logprob, top, .. } => {
                choice.tokens.push(id);
                update.parts = parser.push(id)?;
                choice.reasoning_tokens += usize::from(parser.is_reasoning());
                let spell = |(id, logprob)| {
                    let mut bytes = Vec::new();
                    // A model may have more logits than its tokenizer has tokens.
                    tokenizer.append_bytes(id, true, &mut bytes).ok();
                    (bytes, logprob)
                };
                update.logprobs = logprob.map(|logprob| Logprobs {
                    chosen: spell((id, logprob)),
                    top: top.into_iter().map(spell).collect(),
                });
                if parser.is_stopped() {
                    update.finish =
                        Some(Finish::Stop(first_stop(self.model, job, &choice.tokens)?));
                }
            }
            Event::Finished(Ending::MaxTokens) => update.finish = Some(Finish::MaxTokens),
            Event::Finished(Ending::ContextFull) => update.finish = Some(Finish::ContextFull),
            Event::Finished(_) => update.finish = Some(Finish::EndOfTurn),
            Event::Failed(error) => return Err(error.into()),
            Event::Started { .. } | Event::Embedding(_) | Event::Score(_) => {}
        }

        if update.finish.is_some() {
            update.parts.extend(parser.finish());
        }
        let call = update.parts.iter().position(|part| matches!(part, Part::ToolCall(_)));
        if let Some(call) = call.filter(|_| job.ends_after_call) {
            update.parts.truncate(call + 1);
            update.finish = Some(Finish::EndOfTurn);
        }
        update.parts.iter().for_each(|part| choice.append(part));
        if update.finish == Some(Finish::EndOfTurn) && choice.calls().next().is_some() {
            update.finish = Some(Finish::ToolCalls);
        }
        choice.logprobs.extend(update.logprobs.clone());
        choice.finish.clone_from(&update.finish);
        if update.finish.is_some() {
            self.submitted.tickets[index] = None;
        }
        Ok(update)
    }
}

/// The stop string that ended these tokens.
fn first_stop(model: &ServedModel, job: &Job, tokens: &[u32]) -> ApiResult<String> {
    let mut decoder = model.tokenizer.decoder().continuing().showing_control();
    let mut text = String::new();
    for &id in tokens {
        text += decoder.push(id)?;
    }
    let found = job.stop.iter().filter_map(|stop| Some((text.find(stop)? + stop.len(), stop)));
    Ok(found.min().map(|(_, stop)| stop.clone()).unwrap_or_default())
}
