//! The choices that shape an engine.

use crate::DType;

/// How an [`Engine`](super::Engine) is set up.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The most tokens of a prompt and its answer. The default is what the model was trained for,
    /// but no more than the cache holds.
    pub context: Option<usize>,
    /// How long a sequence is known to get. Without `cache_memory`, the cache may hold that much even
    /// where it is more than the usual share of the device's memory.
    pub expected_tokens: usize,
    /// The most requests that run at once: 32 by default.
    pub parallel: usize,
    /// The most tokens in one step: 512 by default. Longer prompts take several.
    pub batch: usize,
    /// How keys and values are stored: `F16` (the default), `F32`, `Q8_0` or `Q4_0`.
    pub cache_type: DType,
    /// The most bytes that the cache grows to. By default it takes a share of what the device has free.
    pub cache_memory: Option<u64>,
    /// How many requests it accepts beyond `parallel`: 1024 by default.
    pub max_queue: usize,
    /// Whether every pipeline is built at the start, so that no request waits for one: true by
    /// default. If not, the engine starts sooner and builds only those that its steps need.
    pub compiles_ahead: bool,
    /// The length of the first prompt, if it is known. The cache starts with room for it, and its
    /// pipelines are built while the weights are loaded.
    pub first_prompt_len: usize,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            context: None,
            expected_tokens: 0,
            parallel: 32,
            batch: 512,
            cache_type: DType::F16,
            cache_memory: None,
            max_queue: 1024,
            compiles_ahead: true,
            first_prompt_len: 0,
        }
    }
}
