//! Perplexity, by llama-perplexity's method.

use rayon::prelude::*;

use crate::error::{Error, Result};
use crate::llm::{Logits, Session};

/// The running score of a text.
#[derive(Clone, Copy, Debug, Default)]
pub struct Perplexity {
    /// The tokens that have been scored.
    pub tokens: usize,
    sum: f64,
    sum_of_squares: f64,
}

impl Perplexity {
    /// Cuts `text` into chunks as long as the context, and scores the second half of each, so
    /// that every token scored has half a context before it. `bos` replaces each chunk's first
    /// token. `progress` is told of each chunk.
    pub fn measure(
        session: &mut Session,
        text: &[u32],
        bos: Option<u32>,
        mut progress: impl FnMut(&Self),
    ) -> Result<Self> {
        let context = session.context();
        if context < 3 || text.len() < context {
            return Err(Error::Invalid(format!(
                "the text has {} tokens and the context {context}, but the text must fill a \
                 context of at least 3",
                text.len()
            )));
        }
        let mut score = Self::default();
        for chunk in text.chunks_exact(context) {
            session.truncate(0, 0)?;
            session.expect_length(0, context)?;
            let mut lead_in = chunk[..context / 2].to_vec();
            lead_in[0] = bos.unwrap_or(lead_in[0]);
            session.feed(&lead_in, Logits::None)?;
            score.add(session, &chunk[context / 2..])?;
            progress(&score);
        }
        Ok(score)
    }

    /// Scores every token but the first.
    fn add(&mut self, session: &mut Session, tokens: &[u32]) -> Result<()> {
        let (batch, vocabulary) = (session.batch(), session.model().vocabulary());
        for (step, following) in tokens.chunks(batch).zip(tokens[1..].chunks(batch)) {
            let rows = session.feed(step, Logits::All)?.par_chunks(vocabulary);
            let losses: Vec<f64> = rows.zip(following).map(|(row, &id)| loss(row, id)).collect();
            self.tokens += losses.len();
            self.sum += losses.iter().sum::<f64>();
            self.sum_of_squares += losses.iter().map(|loss| loss * loss).sum::<f64>();
        }
        Ok(())
    }

    /// `e` to the mean loss.
    pub fn value(&self) -> f64 {
        (self.sum / self.tokens as f64).exp()
    }

    /// The standard error of [`Self::value`].
    pub fn error(&self) -> f64 {
        let count = self.tokens as f64;
        let variance = (self.sum_of_squares / count - (self.sum / count).powi(2)).max(0.0);
        self.value() * (variance / (count - 1.0).max(1.0)).sqrt()
    }
}

/// The negative log-probability of `token`.
fn loss(logits: &[f32], token: u32) -> f64 {
    let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - max).exp())).sum();
    sum.ln() - f64::from(logits.get(token as usize).map_or(f32::NEG_INFINITY, |logit| logit - max))
}
