//! What a file says of a single token.

use crate::Result;
use crate::gguf::Metadata;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::llm) enum Kind {
    Normal,
    /// A marker that plain text never yields: BOS, a turn's end, the unknown token.
    Control,
    /// A marker that counts wherever its text occurs, such as `<think>`.
    UserDefined,
    /// Padding of the vocabulary.
    Unused,
    /// SentencePiece's `<0x0A>`.
    Byte,
}

/// The token with a role such as `eos`. Writers say "none" with any id outside the vocabulary.
pub(super) fn named_token(metadata: &Metadata, role: &str, count: usize) -> Result<Option<u32>> {
    let id = metadata.optional::<i64>(&format!("tokenizer.ggml.{role}_token_id"))?;
    Ok(id.filter(|id| (0..count as i64).contains(id)).map(|id| id as u32))
}

/// The byte that `<0x0A>` stands for.
pub(super) fn byte_value(token: &str) -> Option<u8> {
    u8::from_str_radix(token.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}
