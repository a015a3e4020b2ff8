//! One request's choice of tokens, and the end of its answer.

use std::collections::{BTreeMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::draw::{Drawn, Edit, Order, RANKED};
use super::request::Request;
use crate::llm::constraint::Constraint;
use crate::llm::ending::Ending;
use crate::llm::model::Model;
use crate::llm::sampler::{Chain, Sampler, ranked};
use crate::{Error, Result};

pub(super) struct Chooser {
    sampler: Sampler,
    /// Its tokens have gone to the scheduler.
    request: Request,
    constraint: Option<Box<dyn Constraint>>,
    /// What the constraint allows next.
    mask: Option<Vec<u32>>,
    /// What is added to logits: the request's biases, and the penalties of the answer's tokens.
    biases: BTreeMap<u32, f32>,
    answered: HashSet<u32>,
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
        let mut biases: BTreeMap<_, _> =
            model.suppressed.iter().map(|&token| (token as u32, f32::NEG_INFINITY)).collect();
        for &(token, bias) in logit_bias {
            if bias.is_nan() || bias == f32::INFINITY {
                return Err(Error::Invalid(format!(
                    "the bias of token {token} is {bias}, but must be finite or -inf"
                )));
            }
            *biases.entry(token).or_default() += bias;
        }
        biases.retain(|_, bias| *bias != 0.0);
        let sampler = Sampler::for_file(&request.sampling, model.file().metadata())?;
        let (mask, answered, generated) = Default::default();
        Ok(Self { sampler, request, constraint, mask, biases, answered, generated })
    }

    pub fn is_constrained(&self) -> bool {
        self.constraint.is_some()
    }

    /// Comes first for each token. Says how the device is to draw it, unless only the host can, and
    /// likewise for as many of the next `count` tokens as do not depend on those before.
    pub fn orders(&mut self, history: &[u32], count: usize) -> Result<Vec<Order>> {
        self.mask = self.ask(|constraint| Ok(constraint.allowed()?.map(<[_]>::to_vec)))?;
        let Some(chain) = self.sampler.chain(0) else { return Ok(Vec::new()) };
        let edit = |(&token, &bias)| (token, Edit { token, bias, penalty: 1.0 });
        let mut edits: BTreeMap<_, _> = self.biases.iter().map(edit).collect();
        let (penalty, recent) = self.sampler.penalty(history);
        for &token in recent {
            edits.entry(token).or_insert(Edit { token, bias: 0.0, penalty }).penalty = penalty;
        }
        let (edits, logprobs) = (edits.into_values().collect(), self.request.logprobs);
        let first = Order { chain, edits, mask: self.mask.clone(), logprobs };
        let has_penalty =
            [self.request.presence_penalty, self.request.frequency_penalty] != [0.0; 2];
        let depends = has_penalty || !recent.is_empty() || self.is_constrained();
        let chains = (0..if depends { 1 } else { count }).filter_map(|at| self.sampler.chain(at));
        Ok(chains.map(|chain| Order { chain, ..first.clone() }).collect())
    }

    /// How a draft is drawn that has `ahead` others before it. It gets the random number that the
    /// token itself will, so that both are the same where the two models agree.
    pub fn draft_order(&self, ahead: usize) -> Order {
        let greedy =
            Chain { top_k: Some(1), top_p: None, min_p: 0.0, temperature: 1.0, uniform: 0.0 };
        let mut chain = self.sampler.chain(ahead).unwrap_or(greedy);
        chain.top_k = Some(chain.top_k.unwrap_or(RANKED).min(RANKED));
        Order { chain, edits: Vec::new(), mask: None, logprobs: None }
    }

    /// How many more tokens the request allows.
    pub fn tokens_left(&self) -> usize {
        self.request.max_tokens.map_or(usize::MAX, |most| most - self.generated)
    }

    /// Takes the token that the device drew.
    pub fn take(&mut self, drawn: Drawn) -> Result<Drawn> {
        self.sampler.advance();
        self.note(drawn)
    }

    /// Draws the token on the host.
    pub fn draw(&mut self, logits: &[f32], history: &[u32]) -> Result<Drawn> {
        let mut adjusted = logits.to_vec();
        self.biases.iter().for_each(|(&token, bias)| adjusted[token as usize] += bias);
        if let Some(mask) = &self.mask {
            for (token, logit) in adjusted.iter_mut().enumerate() {
                if mask.get(token / 32).is_none_or(|word| word >> (token % 32) & 1 == 0) {
                    *logit = f32::NEG_INFINITY;
                }
            }
        }
        let token = self.sampler.sample(&adjusted, history)?;
        let Some(count) = self.request.logprobs else {
            return self.note(Drawn { token, logprob: None, top: Vec::new() });
        };
        let best = logits.iter().copied().fold(f32::MIN, f32::max);
        let sum: f64 = logits.iter().map(|logit| f64::from((logit - best).exp())).sum();
        let logprob = |token: u32| logits[token as usize] - best - sum.ln() as f32;
        let top = ranked(logits, count)?.into_iter().map(|token| (token, logprob(token))).collect();
        self.note(Drawn { token, logprob: Some(logprob(token)), top })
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

    fn note(&mut self, drawn: Drawn) -> Result<Drawn> {
        self.ask(|constraint| constraint.accept(drawn.token))?;
        let Request { presence_penalty, frequency_penalty, .. } = self.request;
        let is_new = self.answered.insert(drawn.token);
        let penalty = frequency_penalty + if is_new { presence_penalty } else { 0.0 };
        if penalty != 0.0 {
            *self.biases.entry(drawn.token).or_default() -= penalty;
        }
        self.generated += 1;
        Ok(drawn)
    }

    /// Calls the constraint, if there is one. If it panics, only its own request fails.
    fn ask<T: Default>(
        &mut self,
        call: impl FnOnce(&mut dyn Constraint) -> Result<T>,
    ) -> Result<T> {
        let Some(constraint) = &mut self.constraint else { return Ok(T::default()) };
        catch_unwind(AssertUnwindSafe(|| call(&mut **constraint)))
            .unwrap_or_else(|_| Err(Error::Internal("the request's constraint panicked".into())))
    }
}
