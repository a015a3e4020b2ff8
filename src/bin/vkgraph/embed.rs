//! `vkgraph embed`

use vkgraph::Error;
use vkgraph::llm::EngineOptions;
use vkgraph::tokenizer::{EncodeOptions, Tokenizer};

use crate::console::{Failure, Outcome, print_line};
use crate::engine::{self, EngineFlags};
use crate::flags::DeviceFlags;
use crate::source::Source;
use crate::text::Text;

/// Prints a text's embedding, a unit vector, as a JSON array
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    text: Text,
    /// Embeds each line by itself, and prints one array a line
    #[arg(long)]
    lines: bool,
    /// Cuts the end off a text that is longer than the context
    #[arg(long)]
    truncate: bool,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        let (text, model) = (self.text.content()?, self.source.open()?);
        let tokenizer = Tokenizer::from_gguf(model.file())?;
        let encode = |text| tokenizer.encode(text, EncodeOptions::default().parse_special(false));
        let texts: Vec<_> =
            if self.lines { text.lines().map(encode).collect() } else { vec![encode(&text)] };
        if self.lines
            && let Some(index) = texts.iter().position(Vec::is_empty)
        {
            return Err(Failure::Error(format!("line {} has no token to embed", index + 1)));
        }

        let parallel = texts.len().clamp(1, EngineOptions::default().parallel);
        let mut options = self.engine.options(parallel);
        options.compiles_ahead = false;
        // An encoder's step is as long as its context, so short lines need more to share one.
        let lengths = texts.iter().map(Vec::len);
        let step = lengths.clone().sum::<usize>().min(options.batch);
        let context = lengths.fold(step, usize::max).clamp(1, model.trained_context());
        options.context.get_or_insert(context);
        options.max_drafts = 0;
        let engine = engine::start(&model, &self.device.open()?, &options)?;

        let fitted = texts.into_iter().map(|mut tokens| {
            if self.truncate {
                tokenizer.truncate(&mut tokens, engine.context());
            }
            tokens
        });
        for (line, embedding) in (1_usize..).zip(engine.embed(fitted)) {
            let vector = embedding.map_err(|error| {
                let place = if self.lines { format!("line {line}: ") } else { String::new() };
                let is_long = matches!(error, Error::ContextFull { .. });
                let advice = if is_long { "; --truncate would cut the text" } else { "" };
                Failure::Error(format!("{place}{error}{advice}"))
            })?;
            print_line(serde_json::to_string(&vector).expect("numbers serialize"))?;
        }
        Ok(())
    }
}
