//! How each family of byte-level models cuts a text into words, which merges never cross.
//!
//! A GGUF file holds only the family's name. The patterns are those of the models' own tokenizers,
//! bar one thing. Most end in `|\s+(?!\S)|\s+`: a run of white space, less its last character if
//! that can go with a following word. Look-ahead needs a backtracking engine, which long runs
//! overflow, so [`Rule::Words`] does that part by hand and the rest runs in linear time.

use regex_automata::meta::Regex;
use regex_automata::{Input, PatternID};

use crate::error::Result;
use crate::gguf::Metadata;

/// Each rule cuts the pieces that the rule before it left. Text between matches is a piece too.
#[derive(Clone, Copy)]
enum Rule {
    Isolate(&'static str),
    /// The pattern, and then the usual alternatives for white space.
    Words(&'static str),
}

const GPT2: Rule = Rule::Words(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+");
const DIGIT: Rule = Rule::Isolate(r"\p{N}");
const LLAMA3: Rule = Rule::Words(concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
));
const QWEN2: Rule = Rule::Words(concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
));
const QWEN35: Rule = Rule::Words(concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+",
    r"|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+",
));

/// A word that ends where lower case turns to upper case.
macro_rules! cased_word {
    () => {
        concat!(
            r"(?:[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)",
        )
    };
}
const GPT4O: Rule = Rule::Words(concat!(
    cased_word!(),
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+",
));
const TEKKEN: Rule =
    Rule::Words(concat!(cased_word!(), r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"));

const DEEPSEEK_CODER: &[Rule] = &[
    Rule::Isolate(r"[\r\n]"),
    Rule::Isolate(r"\s?\p{L}+"),
    Rule::Isolate(r"\s?\p{P}+"),
    Rule::Isolate(r"[\u0800-\u9FA5\uAC00-\uD7FF]+"),
    DIGIT,
];
const DEEPSEEK_V3: &[Rule] = &[
    Rule::Isolate(r"\p{N}{1,3}"),
    Rule::Isolate(r"[\u4E00-\u9FA5\u3040-\u30FF]+"),
    Rule::Words(concat!(
        r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+",
    )),
];

/// What a value of `tokenizer.ggml.pre` stands for.
#[derive(Clone, Copy)]
pub(super) struct Family {
    rules: &'static [Rule],
    /// The text is first brought into Unicode's composed form, NFC.
    pub composes: bool,
    /// A word that is a token is that token, whatever the merges would make of it.
    pub whole_words: bool,
    /// For files that do not say.
    pub adds_bos: bool,
}

impl Family {
    fn named(name: &str) -> Option<Self> {
        let plain = |rules| Self { rules, composes: false, whole_words: false, adds_bos: false };
        Some(match name {
            "gpt-2" | "phi-2" => plain(&[GPT2]),
            "mpt" | "olmo" => Self { composes: true, ..plain(&[GPT2]) },
            "smollm" | "starcoder" | "refact" => plain(&[DIGIT, GPT2]),
            "llama3" | "llama-v3" | "llama-bpe" => {
                Self { whole_words: true, adds_bos: true, ..plain(&[LLAMA3]) }
            }
            "dbrx" | "smaug-bpe" => plain(&[LLAMA3]),
            "qwen2" | "deepseek-r1-qwen" => Self { composes: true, ..plain(&[QWEN2]) },
            "qwen35" => Self { composes: true, ..plain(&[QWEN35]) },
            "gpt-4o" | "llama4" => Self { whole_words: true, ..plain(&[GPT4O]) },
            "tekken" => Self { whole_words: true, adds_bos: true, ..plain(&[TEKKEN]) },
            "deepseek-coder" => plain(DEEPSEEK_CODER),
            "deepseek-v3" => plain(DEEPSEEK_V3),
            _ => return None,
        })
    }
}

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
                "the file names no pre-tokenizer ({KEY}), so GPT-2's is used; if that is not the \
                 model's own, answers will be worse until the model is converted again"
            );
            "gpt-2"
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
