//! Recognizes what a tokenizer does to text before it looks anything up.
//!
//! GGUF cannot spell these steps out. It has a name for each known sequence of them, so the
//! steps in `tokenizer.json` are written in a short normal form and looked up.

use serde_json::Value;

const LLAMA3: &str = r"split (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"split (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"split (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT_4O: &str = r"split [^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"split [^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// A last step: a word that is in the vocabulary is one token, whatever the merges would give.
pub(super) const WHOLE_WORDS: &str = "ignore_merges";

/// One of the steps that versions of transformers write for `remove_extra_whitespaces`.
const DROP_SPACES: &str = "drop spaces";

const STRIP_ACCENTS: &str = "strip accents";
const LOWERCASE: &str = "lowercase";

/// The values of `tokenizer.ggml.pre` for byte-level BPE.
const BYTE_LEVEL: &[(&str, &[&str])] = &[
    ("gpt-2", &["words and bytes"]),
    ("modern-bert", &["NFC", "words and bytes"]),
    ("smollm", &["digits", "words and bytes"]),
    ("llama-bpe", &[LLAMA3, "bytes", WHOLE_WORDS]),
    ("dbrx", &[LLAMA3, "bytes"]),
    ("qwen2", &["NFC", QWEN2, "bytes"]),
    ("qwen35", &["NFC", QWEN35, "bytes"]),
    ("gpt-4o", &[GPT_4O, "bytes"]),
    ("gpt-4o", &[GPT_4O, "bytes", WHOLE_WORDS]),
    ("tekken", &[TEKKEN, "bytes", WHOLE_WORDS]),
];

/// The steps of a normalizer or a pre-tokenizer. One that has no short form stays JSON.
pub(super) fn steps(step: &Value) -> Vec<String> {
    let is = |key: &str, value: &str| step[key] == value;
    let flag = |key: &str, default| step[key].as_bool().unwrap_or(default);
    let on_spaces = step["pattern"]["String"] == " ";
    let short: &[&str] = match step["type"].as_str().unwrap_or_default() {
        _ if step.is_null() => &[],
        "Sequence" => {
            let lists = ["normalizers", "pretokenizers"].map(|key| step[key].as_array());
            return lists.into_iter().flatten().flatten().flat_map(steps).collect();
        }
        "NFC" => &["NFC"],
        "Digits" if flag("individual_digits", false) => &["digits"],
        "ByteLevel" if !flag("add_prefix_space", true) => {
            if flag("use_regex", true) {
                &["words and bytes"]
            } else {
                &["bytes"]
            }
        }
        "Split" if on_spaces => &["split at spaces"],
        // The known patterns match all text, so keeping only their matches drops nothing.
        "Split" if is("behavior", if flag("invert", false) { "Removed" } else { "Isolated" }) => {
            let pattern = step["pattern"]["Regex"].as_str();
            return vec![
                pattern.map_or_else(|| step.to_string(), |regex| format!("split {regex}")),
            ];
        }
        "Prepend" if is("prepend", "▁") => &["prefix"],
        "Replace" if on_spaces && is("content", "▁") => &["mark spaces"],
        "Metaspace" if is("replacement", "▁") && !flag("split", true) => {
            if is("prepend_scheme", "never") {
                &["mark spaces"]
            } else {
                &["prefix", "mark spaces"]
            }
        }
        "Metaspace"
            if is("replacement", "▁")
                && !is("prepend_scheme", "never")
                && flag("add_prefix_space", true) =>
        {
            &["mark words"]
        }
        "Precompiled" => &["character map"],
        "WhitespaceSplit" | "Strip" => &[DROP_SPACES],
        "Replace"
            if step["pattern"]["Regex"] == " {2,}"
                && (is("content", " ") || is("content", "▁")) =>
        {
            &[DROP_SPACES]
        }
        "BertNormalizer" if flag("clean_text", true) && flag("handle_chinese_chars", true) => {
            let lowercases = flag("lowercase", true);
            let strips = flag("strip_accents", lowercases);
            let steps = [(true, "clean"), (strips, STRIP_ACCENTS), (lowercases, LOWERCASE)];
            return steps.iter().filter(|step| step.0).map(|step| step.1.to_owned()).collect();
        }
        "BertPreTokenizer" => &["words and punctuation"],
        _ => return vec![step.to_string()],
    };
    short.iter().map(|&step| step.to_owned()).collect()
}

/// GGUF's name for these steps before byte-level BPE.
pub(super) fn byte_level_name(steps: &[&str]) -> Option<&'static str> {
    BYTE_LEVEL.iter().find(|(_, known)| *known == steps).map(|(name, _)| *name)
}

/// If these are SentencePiece's steps, whether they put a space before the text.
pub(super) fn sentencepiece_prefix(steps: &[&str]) -> Option<bool> {
    match steps {
        ["prefix", "mark spaces"] => Some(true),
        // Once spaces are marked, there are none to split at.
        ["mark spaces"] | ["mark spaces", "split at spaces"] => Some(false),
        _ => None,
    }
}

/// If these are the steps before Unigram, whether they drop extra white space.
pub(super) fn unigram_drops_spaces(steps: &[&str]) -> Option<bool> {
    let rest = steps.strip_prefix(&["character map"]).unwrap_or(steps);
    let rest = rest.strip_suffix(&["mark words"])?;
    rest.iter().all(|&step| step == DROP_SPACES).then_some(!rest.is_empty())
}

/// The character map of a normalizer that starts with one, in Base64.
pub(super) fn character_map(normalizer: &Value) -> Option<&str> {
    normalizer.pointer("/normalizers/0").unwrap_or(normalizer)["precompiled_charsmap"].as_str()
}

/// If these are BERT's steps, whether they strip accents, and whether they drop capitals.
pub(super) fn bert_changes(steps: &[&str]) -> Option<[bool; 2]> {
    let rest = steps.strip_prefix(&["clean"])?.strip_suffix(&["words and punctuation"])?;
    let known = [STRIP_ACCENTS, LOWERCASE];
    rest.iter().all(|step| known.contains(step)).then(|| known.map(|step| rest.contains(&step)))
}
