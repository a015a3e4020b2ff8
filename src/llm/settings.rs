//! A model's hyperparameters: the metadata keys under its architecture's name.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;

use crate::gguf::{FromValue, Metadata, Value};
use crate::{Error, Result};

/// Far above any model's, and low enough that products of counts cannot overflow.
const MAX_COUNT: usize = 1 << 20;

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
        // Some converters give a count for each layer, even if all are the same.
        let count = match self.optional::<Vec<usize>>(key) {
            Ok(Some(counts)) if counts.iter().any(|&count| count != counts[0]) => {
                return Err(self.error(key, "differs between layers, which is not supported"));
            }
            Ok(Some(counts)) => counts.first().copied(),
            _ => self.optional(key)?,
        };
        match count {
            Some(count) if count > MAX_COUNT => {
                Err(self.error(key, format!("is {count}: too large")))
            }
            count => Ok(count.filter(|&count| count > 0)),
        }
    }

    /// A count of the sliding-window layers, which must be that of the others if it is given.
    pub fn same_in_all_layers(&self, key: &'static str, usual: usize) -> Result<()> {
        self.optional_count(key)?.filter(|&count| count != usual).map_or(Ok(()), |count| {
            Err(self.error(key, format!("is {count}, but all layers must have the same, {usual}")))
        })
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
    pub fn read(settings: &Settings, width: usize) -> Result<Self> {
        let count = settings.count("attention.head_count")?;
        let kv_count = settings.optional_count("attention.head_count_kv")?.unwrap_or(count);
        if !count.is_multiple_of(kv_count) {
            let complaint = format!("is {kv_count}, which does not divide the {count} query heads");
            return Err(settings.error("attention.head_count_kv", complaint));
        }
        let len = |key| match settings.optional_count(key)? {
            Some(len) => Ok(len),
            None if width.is_multiple_of(count) => Ok(width / count),
            None => {
                let complaint = format!("is {count}, which does not divide the width {width}");
                Err(settings.error("attention.head_count", complaint))
            }
        };
        let (key_len, value_len) = (len("attention.key_length")?, len("attention.value_length")?);
        settings.same_in_all_layers("attention.key_length_swa", key_len)?;
        settings.same_in_all_layers("attention.value_length_swa", value_len)?;
        Ok(Self { count, kv_count, key_len, value_len })
    }
}
