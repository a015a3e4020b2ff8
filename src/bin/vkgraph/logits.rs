//! `vkgraph logits`

use std::path::PathBuf;

use vkgraph::tools::check_output;
use vkgraph::tools::logits::write_npy;

use crate::console::Outcome;
use crate::flags::{AdapterFlag, DeviceFlags, SessionFlags, place};
use crate::source::Source;

/// Writes the logits after each of a list of tokens, as f32 (tokens, vocabulary)
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// Token ids
    #[arg(long, value_name = "1,2,3", value_delimiter = ',', required = true)]
    tokens: Vec<u32>,
    /// The NumPy file to write
    #[arg(short, long, value_name = "OUT.npy")]
    output: PathBuf,
    #[command(flatten)]
    session: SessionFlags,
    #[command(flatten)]
    adapter: AdapterFlag,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        check_output(&self.output, &self.adapter.lora)?;
        let (model, options) = (
            self.adapter.apply(self.source.open_sparing(&self.output)?)?,
            self.session.options(Some(self.tokens.len())),
        );
        let mut session = place(&model, &self.device.open()?, &options)?.load()?;
        Ok(write_npy(&mut session, &self.tokens, options.batch, &self.output)?)
    }
}
