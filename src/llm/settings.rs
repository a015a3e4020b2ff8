//! A model's hyperparameters: the metadata keys under its architecture's name.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;

use crate::gguf::{FromValue, Metadata, Value};
use crate::{Error, Result};

/// Far above any model's, and low enough that products of counts cannot overflow.
const MAX_COUNT: usize = 1 << 20;
const HEAD_COUNT: &str = "attention.head_count";

/// Reads hyperparameters and remembers which, so that none is passed over in silence.
pub(super) struct Settings<'m> {
    metadata: &'m Metadata,
    prefix: String,
    read: RefCell<HashSet<&'static str>>,
}

impl<'m> Settings<'m> {
    pub fn new(metadata: &'m Metadata, architecture: &str) -> Self {
        Self { metadata, prefix: format!("{architecture}."), read: RefCell::default() }
    }

    pub fn architecture(&self) -> &str {
        self.prefix.trim_end_matches('.')
    }

    pub fn optional<T: FromValue<'m>>(&self, key: &'static str) -> Result<Option<T>> {
        self.dismiss(key);
        self.metadata.optional(&format!("{}{key}", self.prefix))
    }

    /// A number of layers, heads or channels.
    pub fn count(&self, key: &'static str) -> Result<usize> {
        self.optional_count(key)?.ok_or_else(|| self.error(key, "is missing or 0"))
    }

    /// Converters write 0 for what a model does not have, so 0 is `None` too.
    pub fn optional_count(&self, key: &'static str) -> Result<Option<usize>> {
        self.count_of_layer(key, None)
    }

    /// A count that may be a list with one for each layer. Without a layer, all must be the same.
    pub fn count_of_layer(&self, key: &'static str, layer: Option<usize>) -> Result<Option<usize>> {
        let count = match (self.optional::<Vec<usize>>(key), layer) {
            (Ok(Some(counts)), _) if counts.iter().all(|&count| count == counts[0]) => {
                counts.first().copied()
            }
            (Ok(Some(counts)), Some(layer)) => {
                let missing = || self.error(key, format!("has no count for layer {layer}"));
                Some(*counts.get(layer).ok_or_else(missing)?)
            }
            (Ok(Some(_)), None) => {
                return Err(self.error(key, "differs between layers, which is not supported"));
            }
            _ => self.optional(key)?,
        };
        match count {
            Some(count) if count > MAX_COUNT => {
                Err(self.error(key, format!("is {count}: too large")))
            }
            count => Ok(count.filter(|&count| count > 0)),
        }
    }

    /// A factor or an epsilon.
    pub fn positive(&self, key: &'static str) -> Result<f32> {
        self.optional_positive(key)?.ok_or_else(|| self.error(key, "is missing or 0"))
    }

    /// As for counts, 0 is `None`.
    pub fn optional_positive(&self, key: &'static str) -> Result<Option<f32>> {
        match self.optional::<f32>(key)? {
            Some(value) if !value.is_finite() || value < 0.0 => {
                Err(self.error(key, format!("is {value}, but must be a positive number")))
            }
            value => Ok(value.filter(|&value| value > 0.0)),
        }
    }

    /// A positive number that may be a list with one for each layer.
    pub fn number_of_layer(&self, key: &'static str, layer: usize) -> Result<Option<f32>> {
        let Ok(Some(list)) = self.optional::<Vec<f32>>(key) else {
            return self.optional_positive(key);
        };
        let number = list.get(layer).filter(|&&number| number >= 0.0);
        let missing = || self.error(key, format!("has no positive number for layer {layer}"));
        Ok(Some(*number.ok_or_else(missing)?).filter(|&number| number > 0.0))
    }

    /// A layer's element in a list of flags or of numbers, unless the key holds no list.
    pub fn flag_of_layer(&self, key: &'static str, layer: usize) -> Result<Option<bool>> {
        self.dismiss(key);
        let Some(Value::Array(list)) = self.get(key) else { return Ok(None) };
        let element = list.get(layer);
        let number = element.as_ref().and_then(as_number);
        let missing = || self.error(key, format!("has no true or false for layer {layer}"));
        number.map(|number| Some(number != 0.0)).ok_or_else(missing)
    }

    /// A key as it is stored, which does not count as reading it.
    pub fn get(&self, key: &str) -> Option<&'m Value> {
        self.metadata.get(&format!("{}{key}", self.prefix))
    }

    /// Declares that a key has no bearing on this model's results.
    pub fn dismiss(&self, key: &'static str) {
        self.read.borrow_mut().insert(key);
    }

    pub fn error(&self, key: &str, complaint: impl Display) -> Error {
        self.metadata.error(&format!("{}{key}", self.prefix), complaint)
    }

    /// The architecture's keys that nothing has asked for, without their prefix.
    pub fn unread(&self) -> Vec<String> {
        let keys = self.metadata.iter().filter_map(|(key, _)| key.strip_prefix(&self.prefix));
        keys.filter(|key| !self.read.borrow().contains(key)).map(str::to_owned).collect()
    }
}

/// A number, or a flag as 0 or 1.
pub(super) fn as_number(value: &Value) -> Option<f64> {
    f64::from_value(value).or(bool::from_value(value).map(f64::from))
}

/// The extents that every architecture has.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    pub layers: usize,
    /// Layers after those, which only draft tokens for speculative decoding.
    pub draft_layers: usize,
    /// The length of a token's hidden vector.
    pub width: usize,
    pub trained_context: usize,
}

impl Sizes {
    pub fn read(settings: &Settings) -> Result<Self> {
        let blocks = settings.count("block_count")?;
        let draft_layers = settings.optional_count("nextn_predict_layers")?.unwrap_or(0);
        if draft_layers >= blocks {
            let complaint = format!("is {draft_layers}, which leaves none of the {blocks} blocks");
            return Err(settings.error("nextn_predict_layers", complaint));
        }
        let trained_context = match settings.optional::<u32>("context_length")? {
            None | Some(0) => return Err(settings.error("context_length", "is missing or 0")),
            Some(len) => len as usize,
        };
        let width = settings.count("embedding_length")?;
        Ok(Self { layers: blocks - draft_layers, draft_layers, width, trained_context })
    }
}

/// The extents of attention.
#[derive(Clone, Copy, Debug)]
pub(super) struct Heads {
    pub count: usize,
    pub kv_count: usize,
    pub key_len: usize,
    pub value_len: usize,
}

impl Heads {
    /// The layers with a sliding window may have lengths of their own.
    pub fn read(
        settings: &Settings,
        width: usize,
        layer: Option<usize>,
        slides: bool,
    ) -> Result<Self> {
        let count = settings.count_of_layer(HEAD_COUNT, layer)?;
        let count = count.ok_or_else(|| settings.error(HEAD_COUNT, "is missing or 0"))?;
        let kv_count = settings.count_of_layer("attention.head_count_kv", layer)?.unwrap_or(count);
        if !count.is_multiple_of(kv_count) {
            let complaint = format!("is {kv_count}, which does not divide the {count} query heads");
            return Err(settings.error("attention.head_count_kv", complaint));
        }
        let keys = ["attention.value_length", "attention.value_length_swa"];
        let value_len = Self::len(settings, keys, width, slides)?;
        Ok(Self { count, kv_count, key_len: Self::key_len(settings, width, slides)?, value_len })
    }

    pub fn key_len(settings: &Settings, width: usize, slides: bool) -> Result<usize> {
        Self::len(settings, ["attention.key_length", "attention.key_length_swa"], width, slides)
    }

    fn len(
        settings: &Settings,
        keys: [&'static str; 2],
        width: usize,
        slides: bool,
    ) -> Result<usize> {
        let own = if slides { settings.optional_count(keys[1])? } else { None };
        if let Some(len) = own.or(settings.optional_count(keys[0])?) {
            return Ok(len);
        }
        // A hybrid's list has 0 for the layers without attention.
        let listed = settings.optional::<Vec<usize>>(HEAD_COUNT).ok().flatten();
        let listed = listed.and_then(|counts| counts.into_iter().find(|&count| count > 0));
        let count = listed.map_or_else(|| settings.count(HEAD_COUNT), Ok)?;
        if !width.is_multiple_of(count) {
            let complaint = format!("is {count}, which does not divide the width {width}");
            return Err(settings.error(HEAD_COUNT, complaint));
        }
        Ok(width / count)
    }
}
