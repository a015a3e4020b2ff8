//! Choosing a request's tokens on the host, and ending its answer.

use std::collections::BTreeMap;

use super::request::{Event, Request};
use crate::llm::constraint::Constraint;
use crate::llm::ending::Ending;
use crate::llm::model::Model;
use crate::llm::sampler::{Sampler, ranked};
use crate::{Error, Result};

pub(super) struct Chooser {
    sampler: Sampler,
    /// Its tokens have gone to the scheduler.
    request: Request,
    constraint: Option<Box<dyn Constraint>>,
    /// How often the answer has each token.
    counts: BTreeMap<u32, u32>,
    generated: usize,
}

impl Chooser {
    pub fn new(
        model: &Model,
        request: Request,
        constraint: Option<Box<dyn Constraint>>,
    ) -> Result<Self> {
        let Request { presence_penalty, frequency_penalty, ref logit_bias, .. } = request;
        for (name, penalty) in [("presence", presence_penalty), ("frequency", frequency_penalty)] {
            if !penalty.is_finite() {
                return Err(Error::Invalid(format!(
                    "the {name} penalty is {penalty}, but must be finite"
                )));
            }
        }
        model.check_tokens(logit_bias.iter().map(|&(token, _)| token))?;
        let is_bad = |(_, bias): &&(u32, f32)| bias.is_nan() || *bias == f32::INFINITY;
        if let Some((token, bias)) = logit_bias.iter().find(is_bad) {
            return Err(Error::Invalid(format!(
                "the bias of token {token} is {bias}, but must be finite or -inf"
            )));
        }
        let sampler = Sampler::for_file(&request.sampling, model.file().metadata())?;
        Ok(Self { sampler, request, constraint, counts: BTreeMap::new(), generated: 0 })
    }

    /// The token to follow `history`, and its event.
    pub fn choose(&mut self, logits: &[f32], history: &[u32]) -> Result<(u32, Event)> {
        let mut adjusted = self.adjusted(logits);
        if let Some(mask) = self.constraint.as_mut().map(|it| it.allowed()).transpose()?.flatten() {
            for (token, logit) in
                adjusted.get_or_insert_with(|| logits.to_vec()).iter_mut().enumerate()
            {
                if mask.get(token / 32).is_none_or(|word| word >> (token % 32) & 1 == 0) {
                    *logit = f32::NEG_INFINITY;
                }
            }
        }
        let id = self.sampler.sample(adjusted.as_deref().unwrap_or(logits), history)?;
        self.constraint.iter_mut().try_for_each(|it| it.accept(id))?;
        *self.counts.entry(id).or_default() += 1;
        self.generated += 1;
        let Some(count) = self.request.logprobs else {
            return Ok((id, Event::Token { id, logprob: None, top: Vec::new() }));
        };
        let best = logits.iter().copied().fold(f32::MIN, f32::max);
        let sum: f64 = logits.iter().map(|logit| f64::from((logit - best).exp())).sum();
        let logprob = |token: u32| logits[token as usize] - best - sum.ln() as f32;
        let top = ranked(logits, count)?.into_iter().map(|token| (token, logprob(token))).collect();
        Ok((id, Event::Token { id, logprob: Some(logprob(id)), top }))
    }

    /// Why the answer ends here, if it does. `tokens` begin with the prompt.
    pub fn ending(&self, tokens: &[u32], context: usize) -> Option<Ending> {
        let is_end = |token| self.generated > 0 && self.request.end_tokens.contains(token);
        [
            (tokens.last().is_some_and(is_end), Ending::EndToken),
            (self.request.max_tokens == Some(self.generated), Ending::MaxTokens),
            (tokens.len() > context, Ending::ContextFull),
        ]
        .into_iter()
        .find_map(|(holds, ending)| holds.then_some(ending))
    }

    /// The logits with biases and penalties, if there are any.
    fn adjusted(&self, logits: &[f32]) -> Option<Vec<f32>> {
        let Request { presence_penalty, frequency_penalty, ref logit_bias, .. } = self.request;
        if presence_penalty == 0.0 && frequency_penalty == 0.0 && logit_bias.is_empty() {
            return None;
        }
        let mut logits = logits.to_vec();
        for &(token, bias) in logit_bias {
            logits[token as usize] += bias;
        }
        for (&token, &count) in &self.counts {
            logits[token as usize] -= presence_penalty + frequency_penalty * count as f32;
        }
        Some(logits)
    }
}
