//! Finds control and user-defined tokens in a text, before anything else looks at it.

use std::collections::HashSet;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};

use super::token::Kind;
use super::vocab::Vocab;
use crate::{Error, Result};

/// Searching costs memory in proportion. Gemma 3, with 6,400 markers, has 80 KiB of them.
const MAX_MARKER_BYTES: usize = 4 << 20;

pub(in crate::llm) enum Piece<'a> {
    Marker(u32),
    /// Never empty.
    Text(&'a str),
}

pub(in crate::llm) struct Markers {
    searcher: AhoCorasick,
    /// The token of each of the searcher's patterns.
    ids: Vec<u32>,
    swallow_space: bool,
}

impl Markers {
    /// With `swallow_space`, white space after a marker of a turn is dropped.
    pub fn new(vocab: &Vocab, swallow_space: bool) -> Result<Self> {
        let all = vocab.ids_of(Kind::Control).chain(vocab.ids_of(Kind::UserDefined));
        let mut ids: Vec<_> = all.filter(|&id| !vocab.text(id).is_empty()).collect();
        if ids.iter().map(|&id| vocab.text(id).len()).sum::<usize>() > MAX_MARKER_BYTES {
            return Err(Error::Unsupported(format!(
                "the vocabulary's special tokens have more than {MAX_MARKER_BYTES} bytes in all"
            )));
        }
        // Building the searcher takes time quadratic in the copies of a pattern.
        let mut seen = HashSet::new();
        ids.retain(|&id| seen.insert(vocab.text(id)));
        let searcher = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(AhoCorasickKind::NoncontiguousNFA))
            .build(ids.iter().map(|&id| vocab.text(id)))
            .map_err(|error| Error::Unsupported(format!("too many special tokens: {error}")))?;
        Ok(Self { searcher, ids, swallow_space })
    }

    /// Cuts `text` at its markers. Without `parse_special`, control tokens stay text.
    pub fn split<'a>(&self, vocab: &Vocab, text: &'a str, parse_special: bool) -> Vec<Piece<'a>> {
        let mut pieces = Vec::new();
        let mut done = 0;
        for (start, id) in self.find(text) {
            if start < done || (!parse_special && vocab.kind(id) == Kind::Control) {
                continue;
            }
            pieces.extend((done < start).then(|| Piece::Text(&text[done..start])));
            pieces.push(Piece::Marker(id));
            done = start + vocab.text(id).len();
            if self.swallow_space && !matches!(vocab.text(id), "<unk>" | "<s>" | "<|endoftext|>") {
                done = text.len() - text[done..].trim_start().len();
            }
        }
        pieces.extend((done < text.len()).then(|| Piece::Text(&text[done..])));
        pieces
    }

    /// The offset and the id of each marker in `text`.
    pub fn find(&self, text: &str) -> impl Iterator<Item = (usize, u32)> {
        self.searcher.find_iter(text).map(|found| (found.start(), self.ids[found.pattern()]))
    }
}
