//! `vkgraph perplexity`

use rayon::prelude::*;
use vkgraph::llm::{Logits, Session};
use vkgraph::tokenizer::{EncodeOptions, Tokenizer};

use crate::console::{Failure, Outcome, note, print_line};
use crate::flags::{AdapterFlag, DeviceFlags, SessionFlags, at_least_one, place};
use crate::source::Source;
use crate::text::Text;

const CONTEXT: usize = 512;

/// Measures how well a model predicts a text, as llama-perplexity does
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    text: Text,
    /// Stops after this many chunks of one context each
    #[arg(long, value_name = "N", value_parser = at_least_one())]
    chunks: Option<usize>,
    #[command(flatten)]
    session: SessionFlags,
    #[command(flatten)]
    adapter: AdapterFlag,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        let (text, model) = (self.text.content()?, self.adapter.apply(self.source.open()?)?);
        let tokenizer = Tokenizer::from_gguf(model.file())?;
        let tokens = tokenizer.encode(&text, EncodeOptions::default().parse_special(false));
        let options = self.session.options(Some(CONTEXT.min(model.trained_context())));
        let mut session = place(&model, &self.device.open()?, &options)?.load()?;
        let (context, len) = (session.context(), tokens.len());
        if context < 3 || len < context {
            return Err(Failure::Error(format!(
                "the text has {len} tokens and the context {context}, but the text must fill a \
                 context of at least 3"
            )));
        }

        let chunks = tokens.chunks_exact(context).take(self.chunks.unwrap_or(usize::MAX));
        let (count, mut score) = (chunks.len(), Score::default());
        for (number, chunk) in (1..).zip(chunks) {
            session.truncate(0, 0)?;
            session.expect_length(0, context)?;
            // Only the second half is scored, so every scored token has half a context before it.
            let mut first_half = chunk[..context / 2].to_vec();
            first_half[0] = tokenizer.added_bos().unwrap_or(first_half[0]);
            session.feed(&first_half, Logits::None)?;
            score.add(&mut session, &chunk[context / 2..])?;
            note(format_args!("chunk {number} of {count}: {:.4}", score.value()));
        }
        let (value, error, tokens) = (score.value(), score.error(), score.tokens);
        print_line(format_args!("perplexity {value:.4} ± {error:.4} over {tokens} tokens"))
    }
}

/// The losses of the tokens that have been scored.
#[derive(Default)]
struct Score {
    tokens: usize,
    sum: f64,
    sum_of_squares: f64,
}

impl Score {
    /// Scores every token but the first.
    fn add(&mut self, session: &mut Session, tokens: &[u32]) -> Outcome {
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
    fn value(&self) -> f64 {
        (self.sum / self.tokens as f64).exp()
    }

    /// The standard error of [`Self::value`].
    fn error(&self) -> f64 {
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
