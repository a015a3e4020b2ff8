//! `vkgraph tune`

use vkgraph::TuningResult;

use crate::console::{Outcome, note, print_line};
use crate::flags::{DeviceFlags, SessionFlags, at_least_one, load};
use crate::random_text::run_step;
use crate::source::Source;

/// Times tile and workgroup choices for a model on this device, and keeps the fastest
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// The sizes of the steps to tune
    #[arg(long, value_name = "N,..", default_value = "1,512", value_delimiter = ',',
        value_parser = at_least_one())]
    tokens: Vec<usize>,
    /// Tokens in the cache before each step
    #[arg(short, long, value_name = "N", default_value_t = 512)]
    depth: usize,
    /// The most variants to try for each kernel
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = at_least_one())]
    variants: usize,
    /// Lists every variant's time, and keeps nothing
    #[arg(long)]
    list: bool,
    #[command(flatten)]
    session: SessionFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        let most = self.tokens.iter().copied().max().unwrap_or(1);
        let mut options = self.session.options(Some(self.depth.saturating_add(most)));
        options.batch = options.batch.max(most);
        let device = self.device.open()?;
        let mut session = load(&self.source.open()?, &device, &options, most)?;
        for &tokens in &self.tokens {
            note(format_args!("tuning steps of {tokens} tokens"));
            run_step(&mut session, tokens, self.depth)?;
            let results = session.tune_last_step(self.variants)?;
            print_line(report(&results, self.list))?;
            if !self.list {
                note(format_args!("kept in {}", device.keep_winners(&results)?.display()));
            }
        }
        Ok(())
    }
}

/// For each problem the default and the winner, or with `lists_all` every variant.
fn report(results: &[TuningResult], lists_all: bool) -> String {
    let mut text = String::new();
    for result in results {
        text += &format!("{}\n", result.problem);
        for (index, entry @ (variant, time)) in result.times.iter().enumerate() {
            let role = match (index == 0, Some(entry) == result.winner()) {
                (true, true) => " (default, fastest)",
                (true, false) => " (default)",
                (false, true) => " (fastest)",
                (false, false) if lists_all => "",
                (false, false) => continue,
            };
            text += &format!("{:10.1} µs  {variant}{role}\n", time.as_secs_f64() * 1e6);
        }
        for variant in &result.rejected {
            text += &format!("     rejected  {variant}\n");
        }
    }
    text
}
