//! Cuts a text into words, which the merges of a byte-level model never cross.
//!
//! Most models' patterns end in `|\s+(?!\S)|\s+`: a run of white space, less its last character if
//! that can go with a following word. Look-ahead needs a backtracking engine, which long runs
//! overflow, so [`Rule::Words`] does that part by hand and the rest runs in linear time.

use regex_automata::meta::Regex;
use regex_automata::{Input, PatternID};

use super::families::{Family, Rule};
use crate::Result;
use crate::gguf::Metadata;

pub(super) struct PreTokenizer {
    pub family: Family,
    /// One for each rule. A second pattern, if there is one, matches white space.
    regexes: Vec<Regex>,
}

impl PreTokenizer {
    pub fn read(metadata: &Metadata) -> Result<Self> {
        const KEY: &str = "tokenizer.ggml.pre";
        let name = metadata.optional(KEY)?.filter(|name| !matches!(*name, "" | "default"));
        let name = name.unwrap_or_else(|| {
            tracing::warn!(
                "the file names no pre-tokenizer ({KEY}), so llama.cpp's default is used; if that \
                 is not the model's own, answers will be worse until the model is converted again"
            );
            "default"
        });
        let family = Family::named(name).ok_or_else(|| {
            metadata.error(KEY, format!("is {name:?}, a pre-tokenizer that is not supported"))
        })?;
        let compile = |rule: &Rule| match *rule {
            Rule::Isolate(pattern) => fixed_regex(&[pattern]),
            Rule::Words(pattern) => fixed_regex(&[pattern, r"\s+"]),
        };
        Ok(Self { family, regexes: family.rules.iter().map(compile).collect() })
    }

    /// Calls `word` with each word of `text`, in order.
    pub fn split(&self, text: &str, word: &mut dyn FnMut(&str)) {
        split(&self.regexes, text, word);
    }
}

fn split(regexes: &[Regex], text: &str, word: &mut dyn FnMut(&str)) {
    if text.is_empty() {
        return;
    }
    let Some((regex, later)) = regexes.split_first() else { return word(text) };
    let mut done = 0;
    while let Some(found) = regex.search(&Input::new(text).range(done..)) {
        let (start, mut end) = (found.start(), found.end());
        if found.pattern() != PatternID::ZERO && end < text.len() {
            let last = text.floor_char_boundary(end - 1);
            end = if last > start { last } else { end };
        }
        split(later, &text[done..start], word);
        split(later, &text[start..end], word);
        done = end;
    }
    split(later, &text[done..], word);
}

/// Compiles patterns that are part of this crate. Where several match, the first wins.
pub(super) fn fixed_regex(patterns: &[&str]) -> Regex {
    Regex::new_many(patterns).expect("the tests compile every pattern")
}
