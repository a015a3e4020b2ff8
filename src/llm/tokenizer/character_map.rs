//! SentencePiece's precompiled normalizer: a trie of texts, and what each is replaced with.

use unicode_segmentation::UnicodeSegmentation;

use crate::Result;
use crate::gguf::Metadata;

const KEY: &str = "tokenizer.ggml.precompiled_charsmap";

/// The `tokenizers` package maps a longer grapheme character by character.
const MAX_GRAPHEME_BYTES: usize = 5;
/// Unicode's longest expansion, of U+FDFA, has 33 bytes.
const MAX_REPLACEMENT_BYTES: usize = 64;

pub(super) struct CharacterMap {
    /// A double array: a node's child for a byte lies at the node's base XOR that byte.
    nodes: Vec<u32>,
    /// Each ends in a NUL.
    replacements: String,
}

impl CharacterMap {
    pub fn read(metadata: &Metadata) -> Result<Option<Self>> {
        let bytes: Vec<u8> = metadata.optional(KEY)?.unwrap_or_default();
        let damaged = || metadata.error(KEY, "is a damaged normalizer");
        (!bytes.is_empty()).then(|| Self::parse(&bytes).ok_or_else(damaged)).transpose()
    }

    /// The trie's length in bytes comes first, then the trie, and then the replacements.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (len, rest) = bytes.split_first_chunk()?;
        let (trie, texts) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        let (nodes @ [_, ..], []) = trie.as_chunks() else { return None };
        let replacements = str::from_utf8(texts).ok()?;
        replacements.split('\0').all(|text| text.len() <= MAX_REPLACEMENT_BYTES).then(|| Self {
            nodes: nodes.iter().copied().map(u32::from_le_bytes).collect(),
            replacements: replacements.to_owned(),
        })
    }

    pub fn apply(&self, text: &str) -> String {
        let mut mapped = String::with_capacity(text.len());
        for grapheme in text.graphemes(true) {
            let is_short = grapheme.len() <= MAX_GRAPHEME_BYTES;
            match is_short.then(|| self.replacement(grapheme)).flatten() {
                Some(replacement) => mapped += replacement,
                None => mapped.extend(
                    (grapheme.split_inclusive(|_| true))
                        .map(|character| self.replacement(character).unwrap_or(character)),
                ),
            }
        }
        mapped
    }

    /// That of the shortest start of `text` which has one.
    fn replacement(&self, text: &str) -> Option<&str> {
        const IS_VALUE: u32 = 1 << 31;
        const HAS_VALUE: u32 = 1 << 8;
        const IS_FAR: u32 = 1 << 9;
        let node_at = |index: u32| self.nodes.get(index as usize).copied();
        let offset = |node: u32| node >> 10 << if node & IS_FAR == 0 { 0 } else { 8 };
        let mut base = offset(self.nodes[0]);
        for byte in text.bytes().map(u32::from).take_while(|&byte| byte != 0) {
            let node = node_at(base ^ byte).filter(|node| node & (IS_VALUE | 0xFF) == byte)?;
            base ^= byte ^ offset(node);
            if node & HAS_VALUE != 0 {
                let start = (node_at(base)? & !IS_VALUE) as usize;
                return self.replacements.get(start..)?.split('\0').next();
            }
        }
        None
    }
}
