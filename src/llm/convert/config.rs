//! Reads `config.json`, and notices settings that nothing asked for.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::files::read_json;
use crate::{Error, Result};

/// Settings that do not change a trained model's output. A `*` at an end matches anything.
const INERT: &[&str] = &[
    // Where the checkpoint came from, and how to load it.
    "_*",
    "*_version",
    "architectures",
    "auto_map",
    "dtype",
    "torch_dtype",
    "is_llama_config",
    "transformers.js_config",
    "unsloth_*",
    // Training.
    "*dropout",
    "*dropout_prob",
    "*pdrop",
    "gradient_checkpointing",
    "initializer_range",
    "pretraining_tp",
    "router_aux_loss_coef",
    "router_jitter_noise",
    // How transformers runs it, and what that returns.
    "cache_implementation",
    "output_attentions",
    "output_hidden_states",
    "output_past",
    "output_router_logits",
    "reorder_and_upcast_attn",
    "return_dict",
    "task_specific_params",
    "use_cache",
    // Heads for classification.
    "finetuning_task",
    "id2label",
    "label2id",
    "problem_type",
    "sbert_ce_default_activation_function",
    "sentence_transformers",
    "summary_*",
];

/// Far above any real size, and low enough that a product of two cannot overflow.
const MAX_SIZE: usize = 1 << 26;

/// A JSON object of settings. A setting that is `null` counts as absent.
pub(super) struct Config {
    path: PathBuf,
    /// The keys of the objects round this one, each with a dot after it.
    prefix: String,
    settings: Map<String, Value>,
    read: RefCell<HashSet<String>>,
}

impl Config {
    pub(super) fn open(path: &Path) -> Result<Self> {
        Ok(Self::new(path, String::new(), read_json(path)?))
    }

    /// Like `open`, but a missing file has no settings.
    pub(super) fn open_optional(path: &Path) -> Result<Self> {
        if path.exists() {
            Self::open(path)
        } else {
            Ok(Self::new(path, String::new(), Map::new()))
        }
    }

    fn new(path: &Path, prefix: String, settings: Map<String, Value>) -> Self {
        Self { path: path.to_owned(), prefix, settings, read: RefCell::default() }
    }

    /// The object under `key`, which has no settings if it is absent.
    pub(super) fn section(&self, key: &str) -> Result<Self> {
        Ok(self.section_with(key, self.optional(key)?.unwrap_or_default()))
    }

    /// These settings, which errors say to be under `key`.
    pub(super) fn section_with(&self, key: &str, settings: Map<String, Value>) -> Self {
        Self::new(&self.path, format!("{}{key}.", self.prefix), settings)
    }

    pub(super) fn is_section(&self) -> bool {
        !self.prefix.is_empty()
    }

    /// Whether the key is there, even if it is `null`.
    pub(super) fn mentions(&self, key: &str) -> bool {
        self.settings.contains_key(key)
    }

    /// A setting as it is, which from now on counts as read.
    pub(super) fn get(&self, key: &str) -> Option<&Value> {
        self.read.borrow_mut().insert(key.to_owned());
        self.settings.get(key).filter(|value| !value.is_null())
    }

    pub(super) fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        // Python takes 20.0 for 20, so some checkpoints write their counts so.
        let whole = value.as_f64().filter(|&number| number == number as i64 as f64);
        let whole = whole.map(|number| Value::from(number as i64));
        let parsed = T::deserialize(whole.as_ref().unwrap_or(value));
        parsed.map(Some).map_err(|cause| self.error(key, format!("is wrong: {cause}")))
    }

    pub(super) fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| self.error(key, "is missing"))
    }

    /// A count or an extent, which must be there unless it has a default.
    pub(super) fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        match self.optional(key)?.or(default) {
            Some(size @ 1..=MAX_SIZE) => Ok(size),
            Some(size) => Err(self.error(key, format!("is {size}, not from 1 to {MAX_SIZE}"))),
            None => Err(self.error(key, "is missing")),
        }
    }

    /// A positive number, which must be there unless it has a default.
    pub(super) fn number(&self, key: &str, default: Option<f32>) -> Result<f32> {
        match self.optional(key)?.or(default) {
            Some(number) if number > 0.0 && number.is_finite() => Ok(number),
            Some(number) => Err(self.error(key, format!("is {number}, but must be positive"))),
            None => Err(self.error(key, "is missing")),
        }
    }

    pub(super) fn flag(&self, key: &str, default: bool) -> Result<bool> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    /// Which layers are of this kind rather than `full_attention`, if the settings list them.
    pub(super) fn layer_kinds(&self, layers: usize, kind: &str) -> Result<Option<Vec<bool>>> {
        let Some(kinds) = self.optional::<Vec<String>>("layer_types")? else { return Ok(None) };
        if kinds.len() != layers || kinds.iter().any(|it| it != kind && it != "full_attention") {
            let complaint = format!("must be {layers} of {kind} or full_attention");
            return Err(self.error("layer_types", complaint));
        }
        Ok(Some(kinds.iter().map(|it| it == kind).collect()))
    }

    /// For what GGUF has no key for: the setting must be absent, or have the value that readers
    /// assume.
    pub(super) fn assume(&self, key: &str, assumed: impl Into<Value>) -> Result<()> {
        let assumed = assumed.into();
        let same_number = |value: &Value| value.is_number() && value.as_f64() == assumed.as_f64();
        match self.get(key) {
            Some(value) if *value != assumed && !same_number(value) => {
                Err(self.unsupported(key, value, &assumed))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn unsupported(&self, key: &str, value: impl Display, only: impl Display) -> Error {
        self.error(key, format!("is {value}, but only {only} can be converted"))
    }

    pub(super) fn error(&self, key: &str, complaint: impl Display) -> Error {
        Error::format(&self.path, format!("{:?} {complaint}", format!("{}{key}", self.prefix)))
    }

    /// Fails if the conversion would ignore a setting.
    pub(super) fn check_all_read(&self) -> Result<()> {
        let read = self.read.borrow();
        let ignored = |(key, value): &(&String, &Value)| {
            !value.is_null() && !read.contains(*key) && !INERT.iter().any(|p| matches(p, key))
        };
        let remedy = "is a setting that the converted model would ignore; if it has no effect on \
                      the output, remove it";
        self.settings.iter().find(ignored).map_or(Ok(()), |(key, _)| Err(self.error(key, remedy)))
    }
}

/// Whether `name` is `pattern`, in which a `*` at one end stands for anything.
pub(super) fn matches(pattern: &str, name: &str) -> bool {
    match (pattern.strip_prefix('*'), pattern.strip_suffix('*')) {
        (Some(end), _) => name.ends_with(end),
        (_, Some(start)) => name.starts_with(start),
        _ => name == pattern,
    }
}
