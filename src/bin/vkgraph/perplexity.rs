//! `vkgraph perplexity`

use vkgraph::tokenizer::{EncodeOptions, Tokenizer};
use vkgraph::tools::perplexity::Perplexity;

use crate::console::{Outcome, note, print_line};
use crate::flags::{AdapterFlag, DeviceFlags, SessionFlags, at_least_one, place};
use crate::source::Source;
use crate::text::Text;

const CONTEXT: usize = 512;

/// Measures how well a model predicts a text, as llama-perplexity does
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    text: Text,
    /// Stops after this many chunks of one context each
    #[arg(long, value_name = "N", value_parser = at_least_one())]
    chunks: Option<usize>,
    #[command(flatten)]
    session: SessionFlags,
    #[command(flatten)]
    adapter: AdapterFlag,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        let (text, model) = (self.text.content()?, self.adapter.apply(self.source.open()?)?);
        let tokenizer = Tokenizer::from_gguf(model.file())?;
        let mut tokens = tokenizer.encode(&text, EncodeOptions::default().parse_special(false));
        let options = self.session.options(Some(CONTEXT.min(model.trained_context())));
        let mut session = place(&model, &self.device.open()?, &options)?.load()?;
        tokens.truncate(self.chunks.unwrap_or(usize::MAX).saturating_mul(session.context()));

        let (mut done, chunks) = (0, tokens.len() / session.context());
        let score = Perplexity::measure(&mut session, &tokens, tokenizer.added_bos(), |score| {
            done += 1;
            note(format_args!("chunk {done} of {chunks}: {:.4}", score.value()));
        })?;
        let (value, error, tokens) = (score.value(), score.error(), score.tokens);
        print_line(format_args!("perplexity {value:.4} ± {error:.4} over {tokens} tokens"))
    }
}
