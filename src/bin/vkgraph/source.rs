//! The `MODEL` argument.

use std::path::{Path, PathBuf};

use clap::Args;
use vkgraph::Cache;
use vkgraph::gguf::Gguf;
use vkgraph::hub::{Hub, ModelName};
use vkgraph::llm::Model;
use vkgraph::tools::check_output;
use vkgraph::tools::conversions::converted;

use crate::console::{ByteProgress, Failure, Outcome};

#[derive(Args)]
pub struct Source {
    /// A GGUF file, a folder with a safetensors checkpoint, or a Hugging Face owner/repo or
    /// owner/repo:QUANT
    pub model: PathBuf,
}

impl Source {
    /// The file or the folder, downloaded if need be.
    pub fn fetch(&self) -> Outcome<PathBuf> {
        let Some(name) = self.hub_name() else { return Ok(self.model.clone()) };
        let mut bar = ByteProgress::default();
        let fetched = Hub::from_env()?.fetch(&name, |progress| {
            bar.report(&format!("downloading {}", progress.file), progress.done, progress.total);
        });
        fetched.map_err(|error| {
            Failure::Error(format!("{name} is no file or folder, and cannot be fetched: {error}"))
        })
    }

    /// The file, converted if need be.
    pub fn gguf_path(&self) -> Outcome<PathBuf> {
        as_gguf(self.fetch()?)
    }

    pub fn gguf(&self) -> Outcome<Gguf> {
        Ok(Gguf::open(self.gguf_path()?)?)
    }

    pub fn open(&self) -> Outcome<Model> {
        Ok(Model::from_gguf(self.gguf()?)?)
    }

    /// Opens the model for a command that writes `output`, which must be none of its files.
    pub fn open_sparing(&self, output: &Path) -> Outcome<Model> {
        let path = self.fetch()?;
        check_output(output, [&path])?;
        let file = Gguf::open(as_gguf(path)?)?;
        check_output(output, file.parts())?;
        Ok(Model::from_gguf(file)?)
    }

    /// A path that exists comes first, and a mistyped file name is not sent to the hub.
    fn hub_name(&self) -> Option<ModelName> {
        let text = self.model.to_str()?;
        let is_local = self.model.exists() || text.ends_with(".gguf") && !text.contains(':');
        text.parse().ok().filter(|_| !is_local)
    }
}

fn as_gguf(path: PathBuf) -> Outcome<PathBuf> {
    if !path.is_dir() {
        return Ok(path);
    }
    let cache = Cache::Default.folder().ok_or_else(|| {
        Failure::Error("there is no folder for converted models; set VKGRAPH_CACHE_DIR".into())
    })?;
    let mut bar = ByteProgress::default();
    let progress = |done, total| bar.report("converting to GGUF", done, total);
    Ok(converted(&path, &cache, progress)?)
}
