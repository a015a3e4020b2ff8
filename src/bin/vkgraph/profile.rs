//! `vkgraph profile`

use std::path::PathBuf;

use vkgraph::tools::profile;

use crate::console::{Outcome, print_line};
use crate::flags::{DeviceFlags, SessionFlags, at_least_one, load};
use crate::source::Source;

/// Shows the GPU's time for each kernel and dispatch of one step
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// The tokens in the step
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = at_least_one())]
    tokens: usize,
    /// Tokens in the cache before the step
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    depth: usize,
    /// Also writes a Chrome trace, which Perfetto opens
    #[arg(long, value_name = "OUT.json")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    session: SessionFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        let mut options = self.session.options(Some(self.depth.saturating_add(self.tokens)));
        options.batch = options.batch.max(self.tokens);
        let model = match &self.trace {
            Some(path) => self.source.open_sparing(path)?,
            None => self.source.open()?,
        };
        let device = self.device.open()?;
        let peaks = profile::Peaks::measure(&device)?;
        let mut session = load(&model, &device, &options, self.tokens)?;
        let measured = profile::measure(&mut session, self.tokens, self.depth)?;
        if let Some(path) = &self.trace {
            profile::write_trace(&measured, path)?;
        }
        print_line(profile::report(&measured, &peaks))
    }
}
