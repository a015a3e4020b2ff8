//! A model's hyperparameters: the metadata keys under its architecture's name.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;

use crate::error::{Error, Result};
use crate::gguf::{FromValue, Metadata};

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
        match self.optional(key)? {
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

/// The extents that every architecture has.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    pub layers: usize,
    /// The length of a token's hidden vector.
    pub width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub key_len: usize,
    pub value_len: usize,
    pub trained_context: usize,
}

impl Sizes {
    pub fn read(settings: &Settings) -> Result<Self> {
        let width = settings.count("embedding_length")?;
        let heads = settings.count("attention.head_count")?;
        let kv_heads = settings.optional_count("attention.head_count_kv")?.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            let complaint = format!("is {kv_heads}, which does not divide the {heads} query heads");
            return Err(settings.error("attention.head_count_kv", complaint));
        }
        let head_len = |key| match settings.optional_count(key)? {
            Some(len) => Ok(len),
            None if width.is_multiple_of(heads) => Ok(width / heads),
            None => {
                let complaint = format!("is {heads}, which does not divide the width {width}");
                Err(settings.error("attention.head_count", complaint))
            }
        };
        let trained_context = settings.optional::<u32>("context_length")?.filter(|&len| len > 0);
        Ok(Self {
            layers: settings.count("block_count")?,
            width,
            heads,
            kv_heads,
            key_len: head_len("attention.key_length")?,
            value_len: head_len("attention.value_length")?,
            trained_context: trained_context
                .ok_or_else(|| settings.error("context_length", "is missing or 0"))?
                as usize,
        })
    }
}
