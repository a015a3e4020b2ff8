//! The choices that shape a session.

use super::model::Model;
use super::step::CacheShape;
use crate::dtype::DType;
use crate::error::{Error, Result};

const DEFAULT_CONTEXT: usize = 8192;

/// How a [`Session`](super::Session) is set up.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SessionOptions {
    /// The most tokens in each sequence. The default is the model's trained context, but at most
    /// 8192, and less if that is all that fits in the device's memory.
    pub context: Option<usize>,
    /// The number of independent sequences: 1 by default.
    pub sequences: usize,
    /// The most tokens in one step: 512 by default. Longer inputs take several.
    pub batch: usize,
    /// How keys and values are stored: `F16` (the default), `F32`, `Q8_0` or `Q4_0`.
    pub cache_type: DType,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self { context: None, sequences: 1, batch: 512, cache_type: DType::F16 }
    }
}

impl SessionOptions {
    /// Checks the options, and gives the cache that they ask for.
    pub(super) fn cache_shape(&self, model: &Model) -> Result<CacheShape> {
        let Self { context, sequences, batch, cache_type: dtype } = *self;
        let context = context.unwrap_or(model.trained_context().min(DEFAULT_CONTEXT));
        let max_context = model.findings.max_context.unwrap_or(usize::MAX);
        let complaint = if context == 0 || sequences == 0 || batch == 0 {
            "the context, the batch size and the number of sequences must be at least 1".to_owned()
        } else if !matches!(dtype, DType::F32 | DType::F16 | DType::Q8_0 | DType::Q4_0) {
            format!("a KV cache can be F32, F16, Q8_0 or Q4_0, but not {dtype}")
        } else if context > max_context {
            format!(
                "a context of {context} tokens is more than the {max_context} positions that this model has"
            )
        } else if i32::try_from(context.saturating_mul(sequences)).is_err() {
            format!(
                "a context of {context} tokens for {sequences} sequence(s) is more than a cache can hold"
            )
        } else {
            return Ok(CacheShape { context, sequences, dtype });
        };
        Err(Error::Invalid(complaint))
    }
}
