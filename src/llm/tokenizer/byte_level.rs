//! Byte-level BPE, as in GPT-2: the UTF-8 bytes of each word are merged in a listed order.

use super::merge::Merger;
use super::normalizer::{Normalizer, Usual};
use super::pre_tokenizer::PreTokenizer;
use super::vocab::{IndexedStrings, Vocab};
use crate::Result;
use crate::gguf::{Metadata, Strings};

/// The vocabulary spells each byte as a visible character: itself in Latin-1, if that is visible,
/// or else the next free one from U+0100 on.
const BYTE_TO_CHAR: [char; 256] = {
    let (mut chars, mut byte, mut free) = (['\0'; 256], 0, 0x100);
    while byte < 256 {
        if matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) {
            chars[byte] = byte as u8 as char;
        } else {
            chars[byte] = char::from_u32(free).unwrap();
            free += 1;
        }
        byte += 1;
    }
    chars
};

const CHAR_TO_BYTE: [Option<u8>; 0x144] = {
    let (mut bytes, mut byte) = ([None; 0x144], 0);
    while byte < 256 {
        bytes[BYTE_TO_CHAR[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};

pub(super) struct ByteLevel {
    normalizer: Normalizer,
    /// A space goes before a text that starts without one.
    adds_space: bool,
    pre_tokenizer: PreTokenizer,
    /// Pairs as `left right`. A pair's position is its rank.
    merges: IndexedStrings,
    /// Some vocabularies lack the bytes that their training text lacked.
    has_byte: Vec<bool>,
}

impl ByteLevel {
    pub fn read(metadata: &Metadata, vocab: &Vocab) -> Result<Self> {
        let merges: &Strings = metadata.required("tokenizer.ggml.merges")?;
        let pre_tokenizer = PreTokenizer::read(metadata)?;
        let family = pre_tokenizer.family;
        let usual = Usual { composes: family.composes, ..Usual::default() };
        let asks_for_space = metadata.optional("tokenizer.ggml.add_space_prefix")? == Some(true);
        Ok(Self {
            normalizer: Normalizer::read(metadata, usual)?,
            adds_space: asks_for_space && family.can_add_space(),
            pre_tokenizer,
            merges: IndexedStrings::new(merges.clone(), |_| true),
            has_byte: BYTE_TO_CHAR.iter().map(|c| vocab.find(&c.to_string()).is_some()).collect(),
        })
    }

    pub fn usually_adds_bos(&self) -> bool {
        self.pre_tokenizer.family.adds_bos
    }

    pub fn encode(&self, vocab: &Vocab, text: &str, ids: &mut Vec<u32>) {
        let family = self.pre_tokenizer.family;
        let mut text = self.normalizer.apply(text);
        if self.adds_space && !text.starts_with(' ') {
            text.to_mut().insert(0, ' ');
        }
        let has_byte = |byte: &u8| self.has_byte[usize::from(*byte)];
        if let Some(byte) = text.bytes().find(|byte| !has_byte(byte)) {
            tracing::warn!("the vocabulary has no token for the byte {byte:#04x}; it is left out");
        }

        let (mut merger, mut spelled, mut key) = (Merger::default(), String::new(), String::new());
        self.pre_tokenizer.split(&text, &mut |word| {
            spelled.clear();
            spelled.extend(word.bytes().filter(has_byte).map(|b| BYTE_TO_CHAR[usize::from(b)]));
            if family.whole_words
                && let Some(id) = vocab.find(&spelled)
            {
                return ids.push(id);
            }
            let parts = merger.merge(&spelled, |pair, middle| {
                key.clear();
                key.extend([&pair[..middle], " ", &pair[middle..]]);
                // So every part is a token, even if a merge names one that text may not yield.
                self.merges.position(&key).filter(|_| vocab.find(pair).is_some())
            });
            ids.extend(parts.filter_map(|part| vocab.find(part)));
        });
    }
}

/// Appends the bytes that a normal token spells.
pub(super) fn decode(token: &str, bytes: &mut Vec<u8>) {
    for c in token.chars() {
        match CHAR_TO_BYTE.get(c as usize) {
            Some(&Some(byte)) => bytes.push(byte),
            _ => bytes.extend(c.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
}
