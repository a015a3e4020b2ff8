//! Measures tokens per second with the tests and the work of llama-bench.

use std::fmt;
use std::time::Instant;

use serde::Serialize;

use crate::error::Result;
use crate::llm::{Feed, Logits, Session};

/// What is timed, in each of `n_sequences` sequences that already hold `n_depth` tokens: taking
/// in a prompt, and then generating.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Test {
    /// Tokens that are fed at once, for the last one's logits.
    pub n_prompt: usize,
    /// Tokens that are fed one by one, each waiting for its logits.
    pub n_gen: usize,
    /// Tokens in the cache beforehand.
    pub n_depth: usize,
    /// Sequences that share each step.
    pub n_sequences: usize,
}

/// A test's rates, in tokens per second over all sequences.
#[derive(Clone, Debug, Serialize)]
pub struct Measurement {
    /// What was timed.
    #[serde(flatten)]
    pub test: Test,
    /// The mean of the samples.
    pub avg_ts: f64,
    /// Their sample standard deviation.
    pub stddev_ts: f64,
    /// One for each repeat.
    pub samples_ts: Vec<f64>,
}

impl Test {
    /// The tokens in each sequence at the end.
    pub fn context(&self) -> usize {
        self.n_depth.saturating_add(self.n_prompt).saturating_add(self.n_gen)
    }

    /// Fills an empty session to the test's depth, warms up, and times the repeats.
    pub fn measure(&self, session: &mut Session, repeats: usize) -> Result<Measurement> {
        let mut text = RandomText::new(session, self.n_sequences);
        text.feed(session, self.n_depth, Logits::None)?;
        // This compiles the programs, and waits until the cache is filled.
        Self { n_gen: self.n_gen.min(1), ..*self }.run(session, &mut text)?;

        let tokens = ((self.n_prompt + self.n_gen) * self.n_sequences) as f64;
        let samples_ts = (0..repeats).map(|_| Ok(tokens / self.run(session, &mut text)?));
        let samples_ts = samples_ts.collect::<Result<Vec<_>>>()?;
        let avg_ts = samples_ts.iter().sum::<f64>() / repeats as f64;
        let squares: f64 = samples_ts.iter().map(|sample| (sample - avg_ts).powi(2)).sum();
        let stddev_ts = (squares / (repeats.max(2) - 1) as f64).sqrt();
        Ok(Measurement { test: *self, avg_ts, stddev_ts, samples_ts })
    }

    /// Returns the seconds that it took.
    fn run(&self, session: &mut Session, text: &mut RandomText) -> Result<f64> {
        (0..self.n_sequences).try_for_each(|sequence| session.truncate(sequence, self.n_depth))?;
        let start = Instant::now();
        text.feed(session, self.n_prompt, Logits::Last)?;
        (0..self.n_gen).try_for_each(|_| text.feed(session, 1, Logits::Last))?;
        Ok(start.elapsed().as_secs_f64())
    }
}

impl fmt::Display for Test {
    /// llama-bench's name for it, such as `tg128 @ d8192`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut name = match (self.n_prompt, self.n_gen) {
            (prompt, 0) => format!("pp{prompt}"),
            (0, generated) => format!("tg{generated}"),
            (prompt, generated) => format!("pp{prompt}+tg{generated}"),
        };
        if self.n_depth > 0 {
            name += &format!(" @ d{}", self.n_depth);
        }
        if self.n_sequences > 1 {
            name += &format!(" x {}", self.n_sequences);
        }
        f.pad(&name)
    }
}

/// Token ids that differ from call to call, so that a mixture's experts do too.
pub(super) struct RandomText {
    state: u64,
    vocabulary: u64,
    sequences: usize,
}

impl RandomText {
    pub fn new(session: &Session, sequences: usize) -> Self {
        Self { state: 0, vocabulary: session.model().vocabulary() as u64, sequences }
    }

    /// Appends `len` tokens to each sequence.
    pub fn feed(&mut self, session: &mut Session, len: usize, logits: Logits) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let tokens: Vec<u32> = (0..len * self.sequences).map(|_| self.next_token()).collect();
        let feeds = tokens.chunks(len).enumerate().map(|(i, tokens)| Feed::new(i, tokens, logits));
        session.feed_batch(&feeds.collect::<Vec<_>>()).map(drop)
    }

    fn next_token(&mut self) -> u32 {
        // Knuth's 64-bit linear congruential generator, of which only the high bits are good.
        self.state = self.state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        ((self.state >> 32) % self.vocabulary) as u32
    }
}
