//! The `tokenizer.*` keys, from `tokenizer.json` and the files beside it.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::Deserialize;
use serde_json::Value as Json;

use super::config::Config;
use super::generation::{describe_sampling, describe_templates};
use super::pre_tokenizer::{self, WHOLE_WORDS};
use super::ranking;
use crate::formats::read_json_within;
use crate::gguf::{Metadata, Strings};
use crate::{Error, Result};

/// The largest real `tokenizer.json` files have about 35 MB.
const MAX_BYTES: usize = 128 << 20;

/// llama.cpp reads Gemma 4's thoughts and calls from its text, where these must therefore appear.
const GEMMA4_SHOWN: [&str; 7] = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

/// The values of `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

/// `tokenizer.json`.
#[derive(Deserialize)]
struct Definition {
    #[serde(skip)]
    path: PathBuf,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Json,
    #[serde(default)]
    pre_tokenizer: Json,
    #[serde(default)]
    post_processor: Json,
    model: Algorithm,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Algorithm {
    /// A map from text to id. Unigram has a list of texts with their scores.
    vocab: Json,
    /// Only BPE has these.
    merges: Option<Vec<Merge>>,
    byte_fallback: bool,
    ignore_merges: bool,
    unk_token: Option<String>,
    unk_id: Option<usize>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Spaced(String),
    Pair(String, String),
}

impl Merge {
    fn halves(&self) -> (&str, &str) {
        match self {
            Self::Spaced(text) => text.split_once(' ').unwrap_or((text, "")),
            Self::Pair(left, right) => (left, right),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AddedToken {
    id: usize,
    content: String,
    special: bool,
    lstrip: bool,
    rstrip: bool,
    single_word: bool,
}

/// One token for each row of the embedding table.
type Tokens = Vec<(String, Kind)>;

pub(super) fn describe(folder: &Path, config: &Config, metadata: &mut Metadata) -> Result<()> {
    let path = folder.join("tokenizer.json");
    if !path.exists() {
        let message = "there is no tokenizer.json; a tokenizer's `save_pretrained` writes one";
        return Err(Error::format(folder, message));
    }
    let definition = Definition { path: path.clone(), ..read_json_within(&path, MAX_BYTES)? };
    let mut tokens = definition.tokens(config.size("vocab_size", None)?)?;
    let settings = Config::open_optional(&folder.join("tokenizer_config.json"))?;
    let generation = Config::open_optional(&folder.join("generation_config.json"))?;

    special_tokens(folder, &definition, &settings, [config, &generation], &tokens, metadata)?;
    definition.describe_algorithm(&mut tokens, metadata)?;
    let (texts, kinds) = (tokens.iter().map(|token| &token.0), tokens.iter().map(|token| token.1));
    metadata.insert("tokenizer.ggml.tokens", Strings::from_iter(texts));
    metadata.insert("tokenizer.ggml.token_type", Vec::from_iter(kinds.map(|kind| kind as i32)));
    describe_sampling(&generation, metadata)?;
    describe_templates(folder, &settings, metadata)
}

impl Definition {
    fn error(&self, message: impl Into<String>) -> Error {
        Error::format(&self.path, message)
    }

    /// Unigram's tokens, with their scores.
    fn pieces(&self) -> Result<Vec<(&str, f32)>> {
        let wrong =
            |cause| self.error(format!("the vocabulary is no map or list of tokens: {cause}"));
        Vec::deserialize(&self.model.vocab).map_err(wrong)
    }

    fn unknown_token(&self) -> Option<&str> {
        let Algorithm { unk_token, unk_id, vocab, .. } = &self.model;
        unk_token.as_deref().or_else(|| vocab[(*unk_id)?][0].as_str())
    }

    fn tokens(&self, count: usize) -> Result<Tokens> {
        let vocabulary: Vec<(&str, Json)> = match &self.model.vocab {
            Json::Object(ids) => ids.iter().map(|(text, id)| (&text[..], id.clone())).collect(),
            _ => (self.pieces()?.into_iter().enumerate())
                .map(|(id, (text, _))| (text, id.into()))
                .collect(),
        };
        // Embedding tables are often padded to a round size.
        let mut tokens: Tokens =
            (0..count).map(|id| (format!("[PAD{id}]"), Kind::Unused)).collect();
        for (text, id) in vocabulary {
            match id.as_u64().and_then(|id| tokens.get_mut(usize::try_from(id).ok()?)) {
                Some(token) if token.1 == Kind::Unused => *token = (text.to_owned(), Kind::Normal),
                Some(_) => return Err(self.error(format!("two tokens have the id {id}"))),
                None => {
                    let message = format!("token {text:?} has id {id}, but vocab_size is {count}");
                    return Err(self.error(message));
                }
            }
        }
        for added @ AddedToken { content, .. } in &self.added_tokens {
            let Some(token) = tokens.get_mut(added.id) else {
                tracing::warn!("the added token {content:?} has no embedding, and is left out");
                continue;
            };
            // Gemma lists its runs of spaces, which merges build anyway, as added tokens too.
            if !(token.1 == Kind::Normal && content.chars().all(|char| char == '▁')) {
                let kind = if added.special { Kind::Control } else { Kind::UserDefined };
                *token = (content.clone(), kind);
            }
        }
        let has_rules = |added: &&AddedToken| added.lstrip || added.rstrip || added.single_word;
        // Unigram drops those spaces anyway.
        if let Some(AddedToken { content, .. }) = self.added_tokens.iter().find(has_rules)
            && !self.model.vocab.is_array()
        {
            tracing::warn!(
                "GGUF cannot say how tokens such as {content:?} treat spaces round them"
            );
        }
        Ok(tokens)
    }

    /// Sets the keys of one of GGUF's algorithms, and puts `tokens` in the form it wants.
    fn describe_algorithm(&self, tokens: &mut Tokens, metadata: &mut Metadata) -> Result<()> {
        let model = &self.model;
        let steps = [&self.normalizer, &self.pre_tokenizer].map(pre_tokenizer::steps).concat();
        let mut steps: Vec<_> = steps.iter().map(String::as_str).collect();
        steps.extend(model.ignore_merges.then_some(WHOLE_WORDS));
        let unknown = || {
            self.error(format!("GGUF has no name for this normalizer and pre_tokenizer: {steps:?}"))
        };
        let affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
        let affixes = affixes.map(|affix| affix.as_deref().unwrap_or_default());

        let (algorithm, pre) = match (&model.merges, affixes) {
            (None, ["", ""]) if model.vocab.is_array() => {
                let drops = pre_tokenizer::unigram_drops_spaces(&steps).ok_or_else(unknown)?;
                metadata.insert("tokenizer.ggml.remove_extra_whitespaces", drops);
                self.describe_unigram(tokens, metadata)?;
                ("t5", "default")
            }
            (Some(merges), ["", ""]) if model.byte_fallback => {
                let prefix = pre_tokenizer::sentencepiece_prefix(&steps).ok_or_else(unknown)?;
                metadata.insert("tokenizer.ggml.add_space_prefix", prefix);
                metadata.insert("tokenizer.ggml.scores", scores(tokens, merges));
                mark_sentencepiece_kinds(tokens, model.unk_token.as_deref());
                if metadata.optional("general.architecture")? == Some("gemma4") {
                    metadata.insert("tokenizer.ggml.merges", spaced(merges));
                    let shown =
                        tokens.iter_mut().filter(|it| GEMMA4_SHOWN.contains(&it.0.as_str()));
                    shown.for_each(|token| token.1 = Kind::UserDefined);
                    ("gemma4", "gemma4")
                } else {
                    ("llama", "default")
                }
            }
            (Some(merges), ["", ""]) => {
                metadata.insert("tokenizer.ggml.merges", spaced(merges));
                ("gpt2", pre_tokenizer::byte_level_name(&steps).ok_or_else(unknown)?)
            }
            (None, ["##", ""]) => {
                let [strips, lowercases] =
                    pre_tokenizer::bert_changes(&steps).ok_or_else(unknown)?;
                metadata.insert("tokenizer.ggml.normalizer.strip_accents", strips);
                metadata.insert("tokenizer.ggml.normalizer.lowercase", lowercases);
                // GGUF marks the pieces that start a word, where BERT marks those that do not.
                for (text, _) in tokens.iter_mut().filter(|token| token.1 == Kind::Normal) {
                    *text = text.strip_prefix("##").map_or_else(|| format!("▁{text}"), Into::into);
                }
                ("bert", "bert-bge")
            }
            _ => {
                return Err(self.error(format!("the word affixes {affixes:?} cannot be converted")));
            }
        };
        metadata.insert("tokenizer.ggml.model", algorithm);
        metadata.insert("tokenizer.ggml.pre", pre);
        Ok(())
    }

    fn describe_unigram(&self, tokens: &mut Tokens, metadata: &mut Metadata) -> Result<()> {
        let unknown = self.model.unk_id.and_then(|id| tokens.get_mut(id));
        let Some((_, kind)) = unknown.filter(|_| !self.model.byte_fallback) else {
            return Err(self.error("Unigram needs an unk_id, and no byte_fallback"));
        };
        *kind = Kind::Unknown;
        let mut scores = Vec::from_iter(self.pieces()?.into_iter().map(|(_, score)| score));
        scores.resize(tokens.len(), 0.0);
        metadata.insert("tokenizer.ggml.scores", scores);
        metadata.insert("tokenizer.ggml.add_space_prefix", true);
        if let Some(map) = pre_tokenizer::character_map(&self.normalizer) {
            let damaged = |cause| self.error(format!("precompiled_charsmap is damaged: {cause}"));
            let map = BASE64_STANDARD.decode(map).map_err(damaged)?;
            metadata.insert("tokenizer.ggml.precompiled_charsmap", map);
        }
        Ok(())
    }

    /// How many tokens lie between the texts of a pair, if the post-processor says.
    fn separators(&self) -> Option<usize> {
        self.processors().iter().find_map(|step| match step["type"].as_str()? {
            "BertProcessing" => Some(1),
            "RobertaProcessing" => Some(2),
            // The others are the two texts, and a token at each end.
            _ => Some(step["pair"].as_array()?.len().saturating_sub(4)),
        })
    }

    fn processors(&self) -> &[Json] {
        let only = std::slice::from_ref(&self.post_processor);
        self.post_processor["processors"].as_array().map_or(only, Vec::as_slice)
    }

    /// The tokens that are put before and after a text, if the post-processor deals with that.
    fn frame(&self) -> Result<Option<[Option<&str>; 2]>> {
        for step in self.processors() {
            if let Some(pieces) = step["single"].as_array() {
                let ids: Vec<_> = pieces.iter().map(|p| p["SpecialToken"]["id"].as_str()).collect();
                return match ids[..] {
                    [None] => Ok(Some([None, None])),
                    [before, None, after] => Ok(Some([before, after])),
                    [before, after] => Ok(Some([before, after])),
                    _ => Err(self.error("the post_processor adds more than a token at each end")),
                };
            }
            if step["cls"].is_array() {
                return Ok(Some([step["cls"][0].as_str(), step["sep"][0].as_str()]));
            }
        }
        Ok(None)
    }
}

fn spaced(merges: &[Merge]) -> Strings {
    merges.iter().map(Merge::halves).map(|(left, right)| format!("{left} {right}")).collect()
}

/// SentencePiece joins the neighbours that make the token of the highest score, where BPE joins
/// those that come first in its list. So a token scores minus the place of its first merge.
fn scores(tokens: &Tokens, merges: &[Merge]) -> Vec<f32> {
    let joined = merges.iter().map(Merge::halves).map(|(left, right)| [left, right].concat());
    let places: HashMap<_, _> =
        joined.enumerate().rev().map(|(place, text)| (text, place)).collect();
    tokens.iter().map(|(text, _)| -(*places.get(text).unwrap_or(&merges.len()) as f32)).collect()
}

fn mark_sentencepiece_kinds(tokens: &mut Tokens, unknown: Option<&str>) {
    for (text, kind) in tokens {
        let digits = text.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        if digits.is_some_and(|digits| digits.len() == 2 && u8::from_str_radix(digits, 16).is_ok())
        {
            *kind = Kind::Byte;
        } else if Some(text.as_str()) == unknown {
            *kind = Kind::Unknown;
        }
    }
}

/// Declares that the settings which [`special_tokens`] reads have a use.
pub(super) fn dismiss_ids(config: &Config) {
    for role in ["bos", "eos", "unk", "sep", "pad", "mask"] {
        config.get(&format!("{role}_token_id"));
    }
}

/// The ids of the tokens with a role. Four files may name them, the tokenizer's own first.
fn special_tokens(
    folder: &Path,
    definition: &Definition,
    settings: &Config,
    numbering: [&Config; 2],
    tokens: &Tokens,
    metadata: &mut Metadata,
) -> Result<()> {
    let by_role = Config::open_optional(&folder.join("special_tokens_map.json"))?;
    let id_of = |text: &str| tokens.iter().position(|token| token.0 == text).map(|id| id as u32);
    let ids = |role: &str, first: Option<&str>| {
        let named = [settings, &by_role].map(|file| {
            let token = file.get(&format!("{role}_token"))?;
            token.as_str().or(token["content"].as_str())
        });
        let numbered = numbering.map(|file| file.get(&format!("{role}_token_id")));
        let numbered = numbered
            .into_iter()
            .flatten()
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        // Configs say "none" with -1, or with an id past the vocabulary.
        let numbered = numbered.filter_map(Json::as_u64).filter(|&id| id < tokens.len() as u64);
        let named = first.into_iter().chain(named.into_iter().flatten()).filter_map(id_of);
        let mut seen = HashSet::new();
        Vec::from_iter(named.chain(numbered.map(|id| id as u32)).filter(|&id| seen.insert(id)))
    };

    let frame = definition.frame()?;
    let [before, after] = frame.unwrap_or_default();
    let ends = ids("eos", after);
    let ranks = ranking::has_classifier(numbering[0])?;
    let roles = [
        ("bos", ids("bos", before).first().copied()),
        ("eos", ends.first().copied()),
        ("eot", ends.get(1).copied()),
        ("eom", ends.get(2).copied()),
        ("unknown", ids("unk", definition.unknown_token()).first().copied()),
        // GGUF's spelling.
        ("seperator", ids("sep", after.filter(|_| ranks)).first().copied()),
        ("padding", ids("pad", None).first().copied()),
        ("mask", ids("mask", None).first().copied()),
    ];
    for (role, id) in roles {
        if let Some(id) = id {
            metadata.insert(format!("tokenizer.ggml.{role}_token_id"), id);
        }
    }
    if ends.len() > 1 {
        let ends: Vec<_> = ends.iter().map(|&id| id as i32).collect();
        metadata.insert("tokenizer.ggml.eos_token_ids", ends);
    }
    if ranks {
        // Readers join a pair as BERT does, or as RoBERTa does if the separator is RoBERTa's.
        let is_doubled = after == Some("</s>");
        if after.is_none() || definition.separators() != Some(1 + usize::from(is_doubled)) {
            return Err(definition.error("the post_processor joins a pair unlike BERT and RoBERTa"));
        }
        metadata.insert("tokenizer.ggml.add_sep_token", is_doubled);
    }
    for (key, token) in [("add_bos_token", before), ("add_eos_token", after)] {
        let adds = if frame.is_some() { token.is_some() } else { settings.flag(key, false)? };
        metadata.insert(format!("tokenizer.ggml.{key}"), adds);
    }
    Ok(())
}
