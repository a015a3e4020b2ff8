//! The tokens of a file: their texts, their kinds, and which of them have a special role.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use crate::error::Result;
use crate::gguf::{Metadata, Strings};

pub(super) const TOKENS: &str = "tokenizer.ggml.tokens";
const TOKEN_TYPES: &str = "tokenizer.ggml.token_type";

/// The work of encoding grows with the longest token. Real ones stay below 600 bytes.
const MAX_TOKEN_BYTES: usize = 4096;

/// Control tokens that end a turn. Files name only one or two of them, and often not the one that
/// the model says.
const END_OF_TURN: [&str; 17] = [
    "</s>",
    "<eos>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<|call|>",
    "<|end|>",
    "<|end_of_text|>",
    "<|end_of_turn|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|EOT|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<|return|>",
    "<｜end▁of▁sentence｜>",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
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

pub(super) struct Vocab {
    /// Finds only the tokens that plain text may yield.
    tokens: IndexedStrings,
    kinds: Vec<Kind>,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    pub unknown: Option<u32>,
    pub padding: Option<u32>,
    pub end_tokens: Vec<u32>,
}

impl Vocab {
    pub fn read(metadata: &Metadata) -> Result<Self> {
        let texts: &Strings = metadata.required(TOKENS)?;
        if texts.is_empty() || u32::try_from(texts.len()).is_err() {
            return Err(metadata.error(TOKENS, format!("has {} tokens", texts.len())));
        } else if let Some(id) = texts.iter().position(|text| text.len() > MAX_TOKEN_BYTES) {
            let complaint = format!("has a token of more than {MAX_TOKEN_BYTES} bytes, at {id}");
            return Err(metadata.error(TOKENS, complaint));
        }
        let mut kinds = read_kinds(metadata, texts)?;

        // The first of the keys that is there, or else the token that usually has the role.
        let role = |keys: &[&str], usual: &[&str]| -> Result<Option<u32>> {
            for key in keys.iter().map(|key| format!("tokenizer.ggml.{key}_token_id")) {
                match metadata.optional::<i64>(&key)? {
                    // Writers say "none" with -1, signed or not.
                    None | Some(-1 | 0xFFFF_FFFF) => {}
                    Some(id) if (0..texts.len() as i64).contains(&id) => {
                        return Ok(Some(id as u32));
                    }
                    Some(id) => {
                        let complaint = format!("is {id}, but there are {} tokens", texts.len());
                        return Err(metadata.error(&key, complaint));
                    }
                }
            }
            Ok(control_tokens(texts, &kinds).find(|(_, text)| usual.contains(text)).map(|t| t.0))
        };
        let (bos, eos) = if metadata.optional("tokenizer.ggml.model")? == Some("bert") {
            // The format spells "seperator" so.
            (role(&["cls", "bos"], &["[CLS]"])?, role(&["seperator", "eos"], &["[SEP]"])?)
        } else {
            (role(&["bos"], &["<s>"])?, role(&["eos"], &["</s>"])?)
        };
        let unknown = role(&["unknown"], &["<unk>", "[UNK]"])?;
        let padding = role(&["padding"], &[])?;
        let mut named_ends = listed_ends(metadata, texts.len())?;
        named_ends.extend([eos, role(&["eot"], &[])?, role(&["eom"], &[])?].into_iter().flatten());

        for id in [bos, unknown].into_iter().flatten().chain(named_ends.iter().copied()) {
            if texts.get(id as usize).is_some_and(|text| text.starts_with(['<', '['])) {
                kinds[id as usize] = Kind::Control;
            }
        }
        let mut end_tokens = end_of_turn_tokens(texts, &kinds);
        end_tokens.extend(named_ends);
        end_tokens.sort_unstable();
        end_tokens.dedup();

        let is_text = |id: usize| matches!(kinds[id], Kind::Normal | Kind::UserDefined);
        let tokens = IndexedStrings::new(texts.clone(), is_text);
        Ok(Self { tokens, kinds, bos, eos, unknown, padding, end_tokens })
    }

    pub fn len(&self) -> usize {
        self.kinds.len()
    }

    pub fn text(&self, id: u32) -> &str {
        at(&self.tokens.strings, id)
    }

    pub fn kind(&self, id: u32) -> Kind {
        self.kinds[id as usize]
    }

    pub fn ids_of(&self, kind: Kind) -> impl Iterator<Item = u32> {
        (0..self.len() as u32).filter(move |&id| self.kind(id) == kind)
    }

    /// The token spelled `text`, if plain text may yield it: never a control token.
    pub fn find(&self, text: &str) -> Option<u32> {
        self.tokens.position(text)
    }
}

/// An array that has one element for each of `count` tokens.
pub(super) fn check_length(metadata: &Metadata, key: &str, len: usize, count: usize) -> Result<()> {
    if len == count {
        return Ok(());
    }
    Err(metadata.error(key, format!("has {len} elements, but there are {count} tokens")))
}

/// Some files list all of a model's end tokens under one key.
fn listed_ends(metadata: &Metadata, count: usize) -> Result<Vec<u32>> {
    const KEY: &str = "tokenizer.ggml.eos_token_ids";
    let ids: Vec<u32> = metadata.optional(KEY)?.unwrap_or_default();
    match ids.iter().find(|&&id| id as usize >= count) {
        Some(id) => Err(metadata.error(KEY, format!("holds {id}, but there are {count} tokens"))),
        None => Ok(ids),
    }
}

fn read_kinds(metadata: &Metadata, texts: &Strings) -> Result<Vec<Kind>> {
    let types: Vec<i32> = metadata.optional(TOKEN_TYPES)?.unwrap_or_else(|| vec![1; texts.len()]);
    check_length(metadata, TOKEN_TYPES, types.len(), texts.len())?;
    let kind = |(code, text)| match code {
        0 | 1 | 4 if is_turn_marker(text) => Ok(Kind::Control),
        0 | 1 => Ok(Kind::Normal),
        2 | 3 => Ok(Kind::Control),
        4 => Ok(Kind::UserDefined),
        5 => Ok(Kind::Unused),
        6 => Ok(Kind::Byte),
        _ => Err(metadata.error(TOKEN_TYPES, format!("has the unknown type {code}"))),
    };
    types.into_iter().zip(texts.iter()).map(kind).collect()
}

/// Many files leave these typed as ordinary tokens, which would let a user's text forge a turn.
fn is_turn_marker(text: &str) -> bool {
    let between = |open, close| text.strip_prefix(open)?.strip_suffix(close);
    let name = between("<|", "|>").or_else(|| between("<｜", "｜>"));
    name.is_some_and(|name| name.contains(char::is_alphabetic))
        || matches!(text, "<start_of_turn>" | "<end_of_turn>")
}

fn control_tokens<'a>(texts: &'a Strings, kinds: &[Kind]) -> impl Iterator<Item = (u32, &'a str)> {
    let ids = (0..).zip(kinds).filter(|(_, kind)| **kind == Kind::Control);
    ids.map(|(id, _)| (id, at(texts, id)))
}

fn end_of_turn_tokens(texts: &Strings, kinds: &[Kind]) -> Vec<u32> {
    // Where `<|return|>` ends the answer (gpt-oss), `<|end|>` only ends its reasoning.
    let has_return = control_tokens(texts, kinds).any(|(_, text)| text == "<|return|>");
    control_tokens(texts, kinds)
        .filter(|(_, text)| END_OF_TURN.contains(text) && !(has_return && *text == "<|end|>"))
        .map(|(id, _)| id)
        .collect()
}

/// Strings that can be found by their text. Building it allocates nothing per string, which is
/// what keeps the start-up short.
pub(super) struct IndexedStrings {
    strings: Strings,
    positions: HashTable<u32>,
    hasher: DefaultHashBuilder,
}

impl IndexedStrings {
    /// Indexes the positions that `include` accepts. Of equal strings, the first is found.
    pub fn new(strings: Strings, include: impl Fn(usize) -> bool) -> Self {
        let hasher = DefaultHashBuilder::default();
        let mut positions = HashTable::with_capacity(strings.len());
        for (position, text) in strings.iter().enumerate().filter(|&(i, _)| include(i)) {
            let is_same = |&other: &u32| at(&strings, other) == text;
            let rehash = |&other: &u32| hasher.hash_one(at(&strings, other));
            positions.entry(hasher.hash_one(text), is_same, rehash).or_insert(position as u32);
        }
        Self { strings, positions, hasher }
    }

    pub fn position(&self, text: &str) -> Option<u32> {
        let is_same = |&other: &u32| at(&self.strings, other) == text;
        self.positions.find(self.hasher.hash_one(text), is_same).copied()
    }
}

fn at(strings: &Strings, position: u32) -> &str {
    strings.get(position as usize).unwrap_or_default()
}
