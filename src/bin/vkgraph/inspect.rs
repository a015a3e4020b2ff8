//! `vkgraph inspect`

use vkgraph::llm::Model;
use vkgraph::tools::inspect::describe;

use crate::console::{Outcome, note, print_line};
use crate::source::Source;

/// Lists a model's metadata and tensors
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        let file = self.source.gguf()?;
        print_line(describe(&file))?;
        if let Err(reason) = Model::from_gguf(file) {
            note(format_args!("notice: this file cannot be run: {reason}"));
        }
        Ok(())
    }
}
