//! SentencePiece's Unigram, as in XLM-RoBERTa: each word is cut into the tokens whose scores have
//! the highest sum.

use super::normalizer::{Normalizer, Usual};
use super::sentencepiece::SPACE;
use super::token::Kind;
use super::vocab::{TOKENS, Vocab, per_token};
use crate::Result;
use crate::gguf::Metadata;

/// The work for each character grows with the square of the longest token. XLM-RoBERTa's has 48.
const MAX_TOKEN_BYTES: usize = 256;
/// An unknown character scores this much below the rarest token.
const UNKNOWN_PENALTY: f64 = 10.0;

pub(super) struct Unigram {
    normalizer: Normalizer,
    scores: Vec<f32>,
    longest: usize,
    unknown: u32,
    unknown_score: f64,
    /// A space goes before the text, so that its first word looks like any other.
    pub adds_space: bool,
}

/// The best way to cut a word up to some place.
#[derive(Clone, Copy)]
struct Path {
    score: f64,
    /// Its last token, and where that starts.
    id: u32,
    start: usize,
}

impl Unigram {
    pub fn read(metadata: &Metadata, vocab: &Vocab) -> Result<Self> {
        let scores = per_token(metadata, "tokenizer.ggml.scores", vocab.len(), 0.0_f32)?;
        let pieces = || vocab.ids_of(Kind::Normal);
        let longest = pieces().map(|id| vocab.text(id).len()).max().unwrap_or(0);
        if longest > MAX_TOKEN_BYTES {
            let complaint = format!("has a Unigram token of more than {MAX_TOKEN_BYTES} bytes");
            return Err(metadata.error(TOKENS, complaint));
        } else if vocab.ids_of(Kind::Byte).next().is_some() {
            return Err(metadata.error(TOKENS, "has byte tokens, which Unigram does not support"));
        }
        let lowest = pieces().map(|id| scores[id as usize]).fold(0.0, f32::min);
        Ok(Self {
            normalizer: Normalizer::read(metadata, Usual::default())?,
            unknown: vocab.unknown.ok_or_else(|| metadata.error(TOKENS, "has no unknown token"))?,
            unknown_score: f64::from(lowest) - UNKNOWN_PENALTY,
            adds_space: metadata.optional("tokenizer.ggml.add_space_prefix")?.unwrap_or(true),
            scores,
            longest,
        })
    }

    pub fn encode(&self, vocab: &Vocab, text: &str, ids: &mut Vec<u32>) {
        // The character map may leave other white space, at which words end too.
        let text = self.normalizer.apply(text);
        let spelled = match self.normalizer.collapses_spaces {
            true => Vec::from_iter(text.split_whitespace()).join(SPACE),
            false => text.replace(' ', SPACE),
        };
        for (index, word) in spelled.split(SPACE).enumerate() {
            if index > 0 || self.adds_space && !word.is_empty() {
                self.encode_word(vocab, &[SPACE, word].concat(), ids);
            } else {
                self.encode_word(vocab, word, ids);
            }
        }
    }

    fn encode_word(&self, vocab: &Vocab, word: &str, ids: &mut Vec<u32>) {
        let mut best: Vec<Option<Path>> = vec![None; word.len() + 1];
        for (start, first) in word.char_indices() {
            let before = best[start].map_or(0.0, |path| path.score);
            let (rest, shortest) = (&word[start..], first.len_utf8());
            let ends = best[start..].iter_mut().enumerate();
            for (len, known) in ends.take(self.longest.max(shortest) + 1).skip(shortest) {
                let (id, score) = match rest.get(..len).and_then(|piece| vocab.find(piece)) {
                    Some(id) => (id, before + f64::from(self.scores[id as usize])),
                    None if len == shortest => (self.unknown, before + self.unknown_score),
                    None => continue,
                };
                if known.is_none_or(|path| score > path.score) {
                    *known = Some(Path { score, id, start });
                }
            }
        }
        let backwards = std::iter::successors(best[word.len()], |path| best[path.start]);
        let mut pieces: Vec<_> = backwards.map(|path| path.id).collect();
        // One unknown token stands for a whole run.
        pieces.dedup_by(|a, b| a == b && *a == self.unknown);
        ids.extend(pieces.into_iter().rev());
    }
}
