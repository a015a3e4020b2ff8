//! Closes the reasoning once it has had its tokens.

use std::collections::VecDeque;

use llguidance::toktrie::{TokEnv, TokTrie};

use crate::llm::chat::answer::format::Reasoning;
use crate::llm::chat::answer::splitter::Splitter;
use crate::llm::chat::answer::text::{Origin, Text};
use crate::llm::tokenizer::{EncodeOptions, Tokenizer};

#[derive(Clone)]
pub struct Budget {
    tokens_left: usize,
    vocabulary: TokEnv,
    splitter: Splitter,
    /// The start of a character.
    pending: Vec<u8>,
    /// The mark that is forced next. gpt-oss may still call a tool after the first, or reason on;
    /// the second also starts its content.
    closers: [Vec<u32>; 2],
    forced: VecDeque<u32>,
}

impl Budget {
    pub fn new(
        tokenizer: &Tokenizer,
        vocabulary: TokEnv,
        splitter: Splitter,
        reasoning: Reasoning,
        tokens: usize,
    ) -> Self {
        let encode = |mark| tokenizer.encode(mark, EncodeOptions::PLAIN.parse_special(true));
        let closers = [reasoning.end, reasoning.close].map(encode);
        let (pending, forced) = Default::default();
        Self { tokens_left: tokens, vocabulary, splitter, pending, closers, forced }
    }

    /// The token that must come next, if one must.
    pub fn forced(&mut self) -> Option<u32> {
        let is_spent = self.tokens_left == 0 && self.splitter.is_reasoning();
        if is_spent && self.forced.is_empty() && self.pending.is_empty() {
            let second = self.closers[1].clone();
            self.forced = std::mem::replace(&mut self.closers[0], second).into();
        }
        self.forced.front().copied()
    }

    pub fn accept(&mut self, token: u32) {
        self.forced.pop_front();
        self.tokens_left = self.tokens_left.saturating_sub(self.splitter.is_reasoning().into());
        let text = match self.vocabulary.tok_trie().token(token) {
            [TokTrie::SPECIAL_TOKEN_MARKER, name @ ..] => {
                self.pending.clear();
                let name = String::from_utf8_lossy(name);
                let is_marker = self.splitter.format().has_token(&name);
                Text::new(if is_marker { &name } else { "" }, Origin::Marker)
            }
            bytes => {
                self.pending.extend(bytes);
                let whole = match str::from_utf8(&self.pending) {
                    Err(error) if error.error_len().is_none() => error.valid_up_to(),
                    _ => self.pending.len(),
                };
                let bytes = Vec::from_iter(self.pending.drain(..whole));
                Text::new(&String::from_utf8_lossy(&bytes), Origin::Ordinary)
            }
        };
        self.splitter.push(text, false);
    }
}
