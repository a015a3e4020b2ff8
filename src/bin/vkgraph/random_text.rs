//! The tokens that timings are made with.

use vkgraph::Result;
use vkgraph::llm::{Feed, Logits, Session};

/// Runs a step of `tokens` tokens after `depth` others.
pub fn run_step(session: &mut Session, tokens: usize, depth: usize) -> Result<()> {
    let mut text = RandomText::new(session, 1);
    text.feed(session, depth, Logits::None)?;
    text.feed(session, tokens, Logits::Last)
}

/// Token ids that differ from call to call, so that a mixture's experts do too.
pub struct RandomText {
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
