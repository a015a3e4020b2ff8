//! The `MODEL` argument.

use std::path::PathBuf;

use clap::Args;
use vkgraph::gguf::Gguf;
use vkgraph::llm::Model;

use crate::console::Outcome;

#[derive(Args)]
pub struct Source {
    /// A GGUF file
    pub model: PathBuf,
}

impl Source {
    pub fn gguf(&self) -> Outcome<Gguf> {
        Ok(Gguf::open(&self.model)?)
    }

    pub fn open(&self) -> Outcome<Model> {
        Ok(Model::from_gguf(self.gguf()?)?)
    }
}
