//! `vkgraph tokenize`

use vkgraph::tokenizer::{EncodeOptions, Tokenizer};

use crate::console::{Outcome, print_line};
use crate::source::Source;
use crate::text::Text;

/// Prints a text's token ids as a JSON array
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    text: Text,
    /// Adds no BOS or EOS, and reads the text of control tokens as plain text
    #[arg(long)]
    no_special: bool,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        let text = self.text.exact()?;
        let options = if self.no_special { EncodeOptions::PLAIN } else { EncodeOptions::default() };
        let ids = Tokenizer::from_gguf(&self.source.gguf()?)?.encode(&text, options);
        print_line(serde_json::json!(ids))
    }
}
