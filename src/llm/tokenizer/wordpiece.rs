//! WordPiece, as in BERT: each word is cut into the longest tokens that fit, from the left.
//!
//! In a GGUF file a word's first piece starts with `▁`, and the others have no mark.

use regex_automata::meta::Regex;

use super::normalizer::{Normalizer, Usual, without};
use super::pre_tokenizer::fixed_regex;
use super::sentencepiece::SPACE;
use super::vocab::{TOKENS, Vocab};
use crate::Result;
use crate::gguf::Metadata;

/// A longer word is unknown, which also bounds the search.
const MAX_WORD_CHARS: usize = 100;

/// Punctuation and Chinese characters, each of which is a word.
const ALONE: &str = concat!(
    r"[:punct:]\p{P}\u3400-\u4DBF\u4E00-\u9FFF\uF900-\uFAFF",
    r"\u{20000}-\u{2A6DF}\u{2A700}-\u{2B81F}\u{2B920}-\u{2CEAF}\u{2F800}-\u{2FA1F}",
);

pub(super) struct WordPiece {
    unknown: u32,
    normalizer: Normalizer,
    invisible: Regex,
    word: Regex,
}

impl WordPiece {
    pub fn read(metadata: &Metadata, vocab: &Vocab) -> Result<Self> {
        // For files that do not say: only a cased vocabulary has capitals.
        let is_cased = ('A'..='Z').any(|letter| vocab.find(&format!("{SPACE}{letter}")).is_some());
        let usual = Usual { composes: false, lowercases: !is_cased, strips_with_case: true };
        Ok(Self {
            unknown: vocab.unknown.ok_or_else(|| metadata.error(TOKENS, "has no unknown token"))?,
            normalizer: Normalizer::read(metadata, usual)?,
            invisible: fixed_regex(&[r"[\p{Cc}\p{Cf}\p{Co}\uFFFD--\t\n\r]"]),
            word: fixed_regex(&[&format!(r"[{ALONE}]|[^\s{ALONE}]+")]),
        })
    }

    pub fn encode(&self, vocab: &Vocab, text: &str, ids: &mut Vec<u32>) {
        let visible = without(&self.invisible, text);
        let text = self.normalizer.apply(&visible);
        for word in self.word.find_iter(&*text) {
            match pieces(vocab, &text[word.range()]) {
                Some(pieces) => ids.extend(pieces),
                None => ids.push(self.unknown),
            }
        }
    }
}

fn pieces(vocab: &Vocab, word: &str) -> Option<Vec<u32>> {
    if word.chars().count() > MAX_WORD_CHARS {
        return None;
    }
    let marked = format!("{SPACE}{word}");
    let (mut ids, mut rest) = (Vec::new(), marked.as_str());
    while !rest.is_empty() {
        // The mark is no piece by itself, and a later `▁` in the word is no mark.
        let (shortest, longest) = match (ids.is_empty(), rest.starts_with(SPACE)) {
            (true, _) => (SPACE.len() + 1, rest.len()),
            (false, true) => (1, SPACE.len()),
            (false, false) => (1, rest.len()),
        };
        let mut lengths = (shortest..=longest).rev();
        let (id, length) = lengths.find_map(|n| Some((vocab.find(rest.get(..n)?)?, n)))?;
        ids.push(id);
        rest = &rest[length..];
    }
    Some(ids)
}
