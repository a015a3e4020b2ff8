//! `vkgraph embed`

use vkgraph::tokenizer::{EncodeOptions, Tokenizer};

use crate::console::{Failure, Outcome, print_line};
use crate::flags::{DeviceFlags, SessionFlags, place};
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
    #[command(flatten)]
    session: SessionFlags,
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

        let longest = texts.iter().map(Vec::len).max().unwrap_or(0);
        let options = self.session.options(Some(longest.clamp(1, model.trained_context())));
        let mut session = place(&model, &self.device.open()?, &options)?.load()?;
        texts.iter().try_for_each(|tokens| {
            print_line(serde_json::to_string(&session.embed(tokens)?).expect("numbers serialize"))
        })
    }
}
