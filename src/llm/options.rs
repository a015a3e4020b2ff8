//! The choices that shape a session.

use crate::DType;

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
