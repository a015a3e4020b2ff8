//! The engine on which `run`, `serve` and `embed` work.

use std::path::PathBuf;

use vkgraph::Device;
use vkgraph::llm::{Engine, EngineOptions, Model, SessionOptions};

use crate::console::Outcome;
use crate::flags::{SessionFlags, note_memory, offloading};
use crate::source::Source;

#[derive(clap::Args)]
#[command(next_help_heading = "Session")]
pub struct EngineFlags {
    #[command(flatten)]
    session: SessionFlags,
    /// The most memory for the KV cache, such as 512M or 8G [default: a share of what is free]
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    cache_memory: Option<u64>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Speculation")]
pub struct DraftFlags {
    /// A smaller model with the same vocabulary, or an mtp-*.gguf file, which drafts tokens for
    /// MODEL to check
    #[arg(long, value_name = "MODEL")]
    draft: Option<PathBuf>,
    /// The most tokens that are drafted at a time; 0 turns speculation off
    #[arg(long, value_name = "N", default_value_t = EngineOptions::default().max_drafts)]
    max_drafts: usize,
    /// Drafts that many even where it is estimated not to pay
    #[arg(long)]
    always_draft: bool,
    /// Does not draft with the model's own MTP layer
    #[arg(long)]
    no_mtp: bool,
    /// Does not draft by looking up repeats in the context
    #[arg(long)]
    no_lookup: bool,
}

impl DraftFlags {
    pub fn apply(&self, options: &mut EngineOptions) -> Outcome {
        if let Some(model) = self.draft.clone() {
            options.draft_with(Source { model }.drafter()?)?;
        }
        (options.max_drafts, options.always_drafts) = (self.max_drafts, self.always_draft);
        (options.uses_mtp, options.uses_lookup) = (!self.no_mtp, !self.no_lookup);
        Ok(())
    }
}

impl EngineFlags {
    pub fn options(&self, parallel: usize) -> EngineOptions {
        let sizes = self.session.options(None);
        let mut options = EngineOptions::default();
        options.context = sizes.context;
        options.batch = sizes.batch;
        options.cache_type = sizes.cache_type;
        options.cache_memory = self.cache_memory;
        options.parallel = parallel;
        options
    }
}

/// Loads the model, and says what it takes once its cache has grown.
pub fn start(model: &Model, device: &Device, options: &EngineOptions) -> Outcome<Engine> {
    let mut one = SessionOptions::default();
    (one.context, one.expected_tokens) = (options.context, options.first_prompt_len);
    (one.batch, one.cache_type) = (options.batch, options.cache_type);
    let engine = offloading(model, device, &one, |device| Engine::new(model, device, options))?;
    note_memory(engine.context(), format_args!("up to {}", engine.memory()), engine.device());
    Ok(engine)
}

fn bytes(text: &str) -> Result<u64, &'static str> {
    let units = [("K", 10), ("M", 20), ("G", 30), ("", 0)];
    let size = units.iter().find_map(|(unit, shift)| {
        text.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(1 << shift)
    });
    size.ok_or("expected a whole number of bytes, or of K, M or G")
}
