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
    /// The most tokens in each sequence. The default is 8192 or `expected_tokens`, whichever is
    /// more, but no more than the model was trained for or than fits in the device's memory.
    pub context: Option<usize>,
    /// How long a sequence is known to get, which a default context grows to where it can.
    pub expected_tokens: usize,
    /// The number of independent sequences: 1 by default.
    pub sequences: usize,
    /// The most tokens in one step: 512 by default. Longer inputs take several.
    pub batch: usize,
    /// How keys and values are stored: `F16` (the default), `F32`, `Q8_0` or `Q4_0`.
    pub cache_type: DType,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self { context: None, expected_tokens: 0, sequences: 1, batch: 512, cache_type: DType::F16 }
    }
}

impl SessionOptions {
    /// Checks the options, and gives the cache that they ask for.
    pub(super) fn cache_shape(&self, model: &Model) -> Result<CacheShape> {
        let Self { context, expected_tokens, sequences, batch, cache_type: dtype } = *self;
        let default = DEFAULT_CONTEXT.max(expected_tokens).min(model.trained_context());
        let context = context.unwrap_or(default);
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
