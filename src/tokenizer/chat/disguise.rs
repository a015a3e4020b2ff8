//! Keeps a message's text from being read as a control token.
//!
//! A template's output does not tell which text came from a message. So, before rendering, the
//! first character of a marker in a message is swapped for a private-use character. It is swapped
//! back after the output has been cut at the template's own markers.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use super::Message;
use crate::error::{Error, Result};
use crate::tokenizer::Tokenizer;
use crate::tokenizer::vocab::Kind;

const PRIVATE_USE: RangeInclusive<char> = '\u{F0000}'..='\u{10FFFD}';

pub(super) struct Disguise {
    /// For each character of the messages that starts some control token.
    stand_ins: HashMap<char, char>,
    originals: HashMap<char, char>,
}

impl Disguise {
    pub fn new(tokenizer: &Tokenizer, messages: &[Message]) -> Result<Self> {
        let vocab = &tokenizer.vocab;
        let texts = messages.iter().flat_map(|message| [&message.role, &message.content]);
        let present: HashSet<_> = texts.flat_map(|text| text.chars()).collect();
        let template = tokenizer.chat_template().unwrap_or_default();
        let reserved: HashSet<_> = template.chars().filter(|c| PRIVATE_USE.contains(c)).collect();
        let mut free = PRIVATE_USE.rev().filter(|c| !present.contains(c) && !reserved.contains(c));

        let mut stand_ins = HashMap::new();
        for first in vocab.ids_of(Kind::Control).filter_map(|id| vocab.text(id).chars().next()) {
            if present.contains(&first) && !stand_ins.contains_key(&first) {
                let stand_in = free.next().ok_or_else(|| {
                    Error::Invalid("the messages use every private-use character".into())
                })?;
                stand_ins.insert(first, stand_in);
            }
        }
        let originals = stand_ins.iter().map(|(&first, &stand_in)| (stand_in, first)).collect();
        Ok(Self { stand_ins, originals })
    }

    /// Whether no character of any message could start a control token.
    pub fn is_empty(&self) -> bool {
        self.stand_ins.is_empty()
    }

    pub fn hide_at(&self, text: &str, offsets: HashSet<usize>) -> String {
        let hide =
            |(offset, c)| if offsets.contains(&offset) { swap(&self.stand_ins, c) } else { c };
        text.char_indices().map(hide).collect()
    }

    pub fn hide_all(&self, text: &str) -> String {
        text.chars().map(|c| swap(&self.stand_ins, c)).collect()
    }

    pub fn reveal(&self, text: &str) -> String {
        text.chars().map(|c| swap(&self.originals, c)).collect()
    }
}

fn swap(table: &HashMap<char, char>, c: char) -> char {
    table.get(&c).copied().unwrap_or(c)
}
