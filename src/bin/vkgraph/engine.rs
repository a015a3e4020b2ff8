//! The engine on which `run`, `serve` and `embed` work.

use vkgraph::Device;
use vkgraph::llm::{Engine, EngineOptions, Model};

use crate::console::Outcome;
use crate::flags::{SessionFlags, note_memory};

#[derive(clap::Args)]
#[command(next_help_heading = "Session")]
pub struct EngineFlags {
    #[command(flatten)]
    session: SessionFlags,
    /// The most memory for the KV cache, such as 512M or 8G [default: a share of what is free]
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    cache_memory: Option<u64>,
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
    let engine = Engine::new(model, device, options)?;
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
