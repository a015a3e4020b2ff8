//! WordPiece, as in BERT: each word is cut into the longest tokens that fit, from the left.
//!
//! In a GGUF file a word's first piece starts with `▁`, and the others have no mark.

use regex_automata::meta::Regex;
use unicode_normalization::UnicodeNormalization;

use super::pre_tokenizer::fixed_regex;
use super::sentencepiece::SPACE;
use super::vocab::{TOKENS, Vocab};
use crate::error::Result;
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
    /// Text is lower-cased and loses its accents.
    uncased: bool,
    invisible: Regex,
    accent: Regex,
    word: Regex,
}

impl WordPiece {
    pub fn read(metadata: &Metadata, vocab: &Vocab) -> Result<Self> {
        Ok(Self {
            unknown: vocab.unknown.ok_or_else(|| metadata.error(TOKENS, "has no unknown token"))?,
            // No key says so, but only a cased vocabulary has capitals.
            uncased: !('A'..='Z').any(|letter| vocab.find(&format!("{SPACE}{letter}")).is_some()),
            invisible: fixed_regex(&[r"[\p{Cc}\p{Cf}\p{Co}\uFFFD--\t\n\r]"]),
            accent: fixed_regex(&[r"\p{Mn}"]),
            word: fixed_regex(&[&format!(r"[{ALONE}]|[^\s{ALONE}]+")]),
        })
    }

    pub fn encode(&self, vocab: &Vocab, text: &str, ids: &mut Vec<u32>) {
        let mut text = without(&self.invisible, text);
        if self.uncased {
            let plain = without(&self.accent, &text.nfd().collect::<String>());
            // Not `str::to_lowercase`, which gives a word's last sigma another form.
            text = plain.chars().flat_map(char::to_lowercase).collect();
        }
        for word in self.word.find_iter(&text) {
            match pieces(vocab, &text[word.range()]) {
                Some(pieces) => ids.extend(pieces),
                None => ids.push(self.unknown),
            }
        }
    }
}

fn without(regex: &Regex, text: &str) -> String {
    regex.split(text).map(|span| &text[span]).collect()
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
