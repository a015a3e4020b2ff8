//! SentencePiece's BPE, as in Llama 2 and Gemma: characters are merged into the tokens of the
//! highest score, and what is no token falls back to its bytes. Gemma 4 lists its merges instead.

use super::merge::Merger;
use super::normalizer::{Normalizer, Usual};
use super::token::{Kind, byte_value};
use super::vocab::{IndexedStrings, TOKENS, Vocab, per_token};
use crate::Result;
use crate::gguf::{Metadata, Strings};

/// How the vocabulary spells a space.
pub(super) const SPACE: &str = "▁";

pub(super) struct SentencePiece {
    normalizer: Normalizer,
    ranks: Ranks,
    /// The token of each byte, if all have one.
    bytes: Option<Vec<u32>>,
    /// A space goes before the text, so that its first word looks like any other.
    pub adds_space: bool,
}

enum Ranks {
    /// The highest score has the lowest rank.
    OfTokens(Vec<u32>),
    /// Pairs as `left right`. A pair's position is its rank.
    OfMerges(IndexedStrings),
}

impl SentencePiece {
    pub fn read(metadata: &Metadata, vocab: &Vocab) -> Result<Self> {
        let lists_merges = metadata.required::<&str>("tokenizer.ggml.model")? == "gemma4";
        let ranks = if lists_merges {
            let merges: &Strings = metadata.required("tokenizer.ggml.merges")?;
            Ranks::OfMerges(IndexedStrings::new(merges.clone(), |_| true))
        } else {
            let scores = per_token(metadata, "tokenizer.ggml.scores", vocab.len(), 0.0_f32)?;
            Ranks::OfTokens(scores.into_iter().map(rank).collect())
        };

        let mut bytes = vec![None; 256];
        for id in vocab.ids_of(Kind::Byte) {
            let byte = byte_value(vocab.text(id)).ok_or_else(|| {
                metadata.error(TOKENS, format!("has a byte token that is not <0xNN>, at {id}"))
            })?;
            bytes[usize::from(byte)] = Some(id);
        }
        let bytes: Option<Vec<_>> = bytes.into_iter().collect();
        if bytes.is_none() && vocab.unknown.is_none() {
            return Err(metadata.error(TOKENS, "has neither all bytes nor an unknown token"));
        }
        let adds_space =
            metadata.optional("tokenizer.ggml.add_space_prefix")?.unwrap_or(!lists_merges);
        let normalizer = Normalizer::read(metadata, Usual::default())?;
        Ok(Self { normalizer, ranks, bytes, adds_space })
    }

    pub fn encode(&self, vocab: &Vocab, text: &str, ids: &mut Vec<u32>) {
        let text = self.normalizer.apply(text);
        let prefix = if self.adds_space && !text.is_empty() { SPACE } else { "" };
        let spelled = format!("{prefix}{}", text.replace(' ', SPACE));
        let mut key = String::new();
        let rank = |pair: &str, middle: usize| match (&self.ranks, vocab.find(pair)?) {
            (Ranks::OfTokens(ranks), id) => Some(ranks[id as usize]),
            (Ranks::OfMerges(merges), _) => {
                key.clear();
                key.extend([&pair[..middle], " ", &pair[middle..]]);
                merges.position(&key)
            }
        };
        let start = ids.len();
        for part in Merger::default().merge(&spelled, rank) {
            match (vocab.find(part), &self.bytes) {
                (Some(id), _) => ids.push(id),
                (None, Some(bytes)) => ids.extend(part.bytes().map(|b| bytes[usize::from(b)])),
                // One unknown token stands for a whole run.
                (None, None) if ids[start..].last() == vocab.unknown.as_ref() => {}
                (None, None) => ids.extend(vocab.unknown),
            }
        }
    }
}

/// An integer that falls as `score` rises.
fn rank(score: f32) -> u32 {
    // Adding zero makes -0 equal to 0.
    let bits = (score + 0.0).to_bits();
    if bits >> 31 == 1 { bits } else { !bits & (u32::MAX >> 1) }
}
