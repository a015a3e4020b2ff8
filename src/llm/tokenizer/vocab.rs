//! The tokens of a file: their texts, their kinds, and which of them have a special role.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::ends::Ends;
use super::token::{Kind, byte_value, named_token};
use crate::Result;
use crate::gguf::{FromValue, Metadata, Strings};

pub(super) const TOKENS: &str = "tokenizer.ggml.tokens";

/// The work of encoding grows with the longest token. Real ones stay below 600 bytes.
const MAX_TOKEN_BYTES: usize = 4096;

pub(in crate::llm) struct Vocab {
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
        let model: &str = metadata.required("tokenizer.ggml.model")?;
        let mut kinds = read_kinds(metadata, texts, matches!(model, "llama" | "gemma4"))?;

        // The first of the keys that names a token, or else the one that usually has the role.
        // SentencePiece's have the first three ids, whatever type the file gives them.
        let role = |keys: &[&str], usual: &[&str]| -> Result<Option<u32>> {
            for key in keys {
                if let Some(id) = named_token(metadata, key, texts.len())? {
                    return Ok(Some(id));
                }
            }
            let may_have_role =
                |id: u32| kinds[id as usize] == Kind::Control || model == "llama" && id < 3;
            let mut ids = (0..texts.len() as u32).filter(|&id| may_have_role(id));
            Ok(ids.find(|&id| usual.contains(&at(texts, id))))
        };
        let (bos, eos) = if model == "bert" {
            // The format spells "seperator" so.
            (role(&["cls", "bos"], &["[CLS]"])?, role(&["seperator", "eos"], &["[SEP]"])?)
        } else {
            (role(&["bos"], &["<s>", "<bos>"])?, role(&["eos"], &["</s>", "<eos>"])?)
        };
        let unknown = role(&["unknown"], &["<unk>", "[UNK]"])?;
        let padding = role(&["padding"], &[])?;
        let ends = Ends::read(metadata, texts.len(), eos)?;

        for id in [bos, unknown].into_iter().flatten().chain(ends.named()) {
            if texts.get(id as usize).is_some_and(|text| text.starts_with(['<', '['])) {
                kinds[id as usize] = Kind::Control;
            }
        }
        let end_tokens = ends.all(texts, &kinds);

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

/// An array with an element for each of `count` tokens, which are all `usual` if it is missing.
pub(super) fn per_token<'m, T: Clone>(
    metadata: &'m Metadata,
    key: &str,
    count: usize,
    usual: T,
) -> Result<Vec<T>>
where
    Vec<T>: FromValue<'m>,
{
    let mut values = metadata.optional(key)?.unwrap_or_else(|| vec![usual; count]);
    if values.len() < count {
        let complaint = format!("has {} elements, but there are {count} tokens", values.len());
        return Err(metadata.error(key, complaint));
    }
    values.truncate(count);
    Ok(values)
}

fn read_kinds(metadata: &Metadata, texts: &Strings, has_bytes: bool) -> Result<Vec<Kind>> {
    let types = per_token(metadata, "tokenizer.ggml.token_type", texts.len(), 1_i32)?;
    let kind = |(code, text): (i32, &str)| match code {
        2 | 3 => Kind::Control,
        5 => Kind::Unused,
        6 => Kind::Byte,
        _ if is_turn_marker(text) => Kind::Control,
        4 => Kind::UserDefined,
        _ if has_bytes && text.len() == 6 && byte_value(text).is_some() => Kind::Byte,
        _ => Kind::Normal,
    };
    Ok(types.into_iter().zip(texts.iter()).map(kind).collect())
}

/// Many files leave these typed as ordinary tokens, which would let a user's text forge a turn.
fn is_turn_marker(text: &str) -> bool {
    let between = |open, close| text.strip_prefix(open)?.strip_suffix(close);
    let name = between("<|", "|>").or_else(|| between("<｜", "｜>"));
    name.is_some_and(|name| name.contains(char::is_alphabetic))
        || matches!(text, "<start_of_turn>" | "<end_of_turn>")
        || matches!(text, "<start_of_image>" | "<end_of_image>" | "<|image>" | "<image|>")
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
