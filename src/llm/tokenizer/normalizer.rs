//! What is done to a text before it is cut into tokens.

use std::borrow::Cow;

use regex_automata::meta::Regex;
use unicode_normalization::{UnicodeNormalization, is_nfc};

use super::character_map::CharacterMap;
use super::pre_tokenizer::fixed_regex;
use crate::Result;
use crate::gguf::Metadata;

/// What a kind of tokenizer does where the file does not say.
#[derive(Default)]
pub(super) struct Usual {
    pub composes: bool,
    pub lowercases: bool,
    /// As in BERT, accents go when capitals do.
    pub strips_with_case: bool,
}

pub(super) struct Normalizer {
    character_map: Option<CharacterMap>,
    /// Into Unicode's composed form, NFC.
    composes: bool,
    /// Finds the accents, if they are to go.
    accents: Option<Regex>,
    lowercases: bool,
    /// Runs of spaces become one, and those at the ends go.
    pub collapses_spaces: bool,
}

impl Normalizer {
    pub fn read(metadata: &Metadata, usual: Usual) -> Result<Self> {
        let flag = |key, usually| -> Result<bool> {
            Ok(metadata.optional(&format!("tokenizer.ggml.{key}"))?.unwrap_or(usually))
        };
        let lowercases = flag("normalizer.lowercase", usual.lowercases)?;
        let strips = flag("normalizer.strip_accents", usual.strips_with_case && lowercases)?;
        Ok(Self {
            character_map: CharacterMap::read(metadata)?,
            composes: flag("normalizer.nfc", usual.composes)?,
            accents: strips.then(|| fixed_regex(&[r"\p{Mn}"])),
            lowercases,
            collapses_spaces: flag("remove_extra_whitespaces", false)?,
        })
    }

    pub fn apply<'t>(&self, text: &'t str) -> Cow<'t, str> {
        let mut text =
            self.character_map.as_ref().map_or(Cow::from(text), |map| map.apply(text).into());
        if self.composes && !is_nfc(&text) {
            text = text.nfc().collect();
        }
        if let Some(accents) = &self.accents {
            text = without(accents, &text.nfd().collect::<String>()).into();
        }
        if self.lowercases {
            // Not `str::to_lowercase`, which gives a word's last sigma another form.
            text = text.chars().flat_map(char::to_lowercase).collect();
        }
        if self.collapses_spaces {
            let words: Vec<_> = text.split(' ').filter(|word| !word.is_empty()).collect();
            text = words.join(" ").into();
        }
        text
    }
}

pub(super) fn without(regex: &Regex, text: &str) -> String {
    regex.split(text).map(|span| &text[span]).collect()
}
