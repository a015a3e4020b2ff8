//! The choices that shape an engine.

use crate::gguf::Gguf;
use crate::llm::model::{Model, has_only_mtp_layers};
use crate::{DType, Result};

/// How an [`Engine`](super::Engine) is set up.
#[derive(Clone, Debug)]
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
    /// Whether requests may have images, which takes two more programs.
    pub takes_images: bool,
    /// The most tokens that are drafted for a request in one step: 7 by default. With 0 there is no
    /// speculation.
    pub max_drafts: usize,
    /// A smaller model with the same vocabulary, which drafts in place of any MTP layer.
    pub draft_model: Option<Model>,
    /// A file with the model's MTP layer, such as llama.cpp's `mtp-*.gguf`, which drafts in place of
    /// the model's own.
    pub mtp_file: Option<Gguf>,
    /// Whether the model's own MTP layer drafts, if it has one: true by default.
    pub uses_mtp: bool,
    /// Whether a text that repeats earlier tokens is drafted to go on as those did: true by default.
    pub uses_lookup: bool,
    /// Whether it drafts as much as it may even where that is estimated not to pay.
    pub always_drafts: bool,
}

impl EngineOptions {
    /// Makes `file` the `mtp_file` if it has only MTP layers, and else the `draft_model`.
    ///
    /// # Errors
    /// Those of [`Model::from_gguf`]. An MTP layer is checked when the engine starts.
    pub fn draft_with(&mut self, file: Gguf) -> Result<()> {
        (self.draft_model, self.mtp_file) = match has_only_mtp_layers(&file) {
            true => (None, Some(file)),
            false => (Some(Model::from_gguf(file)?), None),
        };
        Ok(())
    }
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
            takes_images: false,
            max_drafts: 7,
            draft_model: None,
            mtp_file: None,
            uses_mtp: true,
            uses_lookup: true,
            always_drafts: false,
        }
    }
}
