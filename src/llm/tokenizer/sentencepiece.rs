//! SentencePiece's BPE, as in Llama 2 and Gemma: characters are merged into the tokens of the
//! highest score, and what is no token falls back to its bytes.

use super::merge::Merger;
use super::normalizer::{Normalizer, Usual};
use super::token::{Kind, byte_value};
use super::vocab::{TOKENS, Vocab, per_token};
use crate::Result;
use crate::gguf::Metadata;

/// How the vocabulary spells a space.
pub(super) const SPACE: &str = "▁";

pub(super) struct SentencePiece {
    normalizer: Normalizer,
    /// By token; the highest score has the lowest rank.
    ranks: Vec<u32>,
    /// The token of each byte, if all have one.
    bytes: Option<Vec<u32>>,
    /// A space goes before the text, so that its first word looks like any other.
    pub adds_space: bool,
}

impl SentencePiece {
    pub fn read(metadata: &Metadata, vocab: &Vocab) -> Result<Self> {
        let scores = per_token(metadata, "tokenizer.ggml.scores", vocab.len(), 0.0_f32)?;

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
        let adds_space = metadata.optional("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
        let normalizer = Normalizer::read(metadata, Usual::default())?;
        Ok(Self { normalizer, ranks: scores.into_iter().map(rank).collect(), bytes, adds_space })
    }

    pub fn encode(&self, vocab: &Vocab, text: &str, ids: &mut Vec<u32>) {
        let text = self.normalizer.apply(text);
        let prefix = if self.adds_space && !text.is_empty() { SPACE } else { "" };
        let spelled = format!("{prefix}{}", text.replace(' ', SPACE));
        let rank = |pair: &str, _| Some(self.ranks[vocab.find(pair)? as usize]);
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
