//! The `MODEL` argument.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use clap::Args;
use vkgraph::convert::{check_config, convert_cached, convert_projector_cached, has_projector};
use vkgraph::files::check_output;
use vkgraph::gguf::Gguf;
use vkgraph::hub::{Hub, ModelName, Progress};
use vkgraph::llm::Model;
use vkgraph::{Cache, Error, onnx};

use crate::console::{ByteProgress, Failure, Outcome};

#[derive(Args)]
pub struct Source {
    /// A GGUF file, a folder with a safetensors checkpoint, or a Hugging Face owner/repo,
    /// owner/repo:QUANT or address
    pub model: PathBuf,
}

impl Source {
    /// The file or the folder, downloaded if need be.
    fn fetch(&self) -> Outcome<PathBuf> {
        self.fetch_by(self.model.clone(), |hub, name, progress| {
            hub.fetch_checked(name, check_convertible, progress)
        })
    }

    /// The checkpoint's folder, downloaded if need be.
    pub fn checkpoint(&self) -> Outcome<PathBuf> {
        self.fetch_by(self.model.clone(), |hub, name, progress| {
            hub.fetch_checkpoint(name, check_convertible, progress)
        })
    }

    /// The projector that comes with a checkpoint or a hub model, downloaded and converted if need be.
    pub fn projector(&self) -> Outcome<Option<PathBuf>> {
        let path = self.fetch()?;
        if !path.is_dir() {
            return self.fetch_by(None, |hub, name, progress| hub.fetch_projector(name, progress));
        } else if !has_projector(&path)? {
            return Ok(None);
        }
        let mut bar = ByteProgress::default();
        let progress = |done, total| bar.report("converting the projector", done, total);
        Ok(Some(convert_projector_cached(&path, converted_folder()?, progress)?))
    }

    /// The model if its name says that it is ONNX, downloaded if need be.
    pub fn onnx(&self) -> Outcome<Option<onnx::Model>> {
        let name = self.model.to_string_lossy().to_lowercase();
        if !name.trim_end_matches("?download=true").ends_with(".onnx") {
            return Ok(None);
        }
        let path = self.fetch_by(self.model.clone(), |hub, name, progress| {
            hub.fetch_file(name, |path| onnx::Model::external_files(path), progress)
        })?;
        Ok(Some(onnx::Model::open(path)?))
    }

    /// `local` is the result for a model that is not the hub's.
    fn fetch_by<T>(
        &self,
        local: T,
        fetch: impl FnOnce(Hub, &ModelName, &mut dyn FnMut(Progress)) -> vkgraph::Result<T>,
    ) -> Outcome<T> {
        let Some(name) = ModelName::unless_local(&self.model)? else { return Ok(local) };
        let mut bar = ByteProgress::default();
        let fetched = fetch(Hub::from_env()?, &name, &mut |progress| {
            let Progress { file, done, total, verifying, .. } = progress;
            // The report that ends a download comes after its verification.
            if done < total {
                let task = if verifying { "verifying" } else { "downloading" };
                bar.report(&format!("{task} {file}"), done, total);
            }
        });
        fetched.map_err(|error| match error {
            Error::Network(_) => Failure::Error(format!(
                "{name} is no file or folder, and cannot be fetched: {error}"
            )),
            _ => error.into(),
        })
    }

    /// The file, converted if need be.
    pub fn gguf_path(&self) -> Outcome<PathBuf> {
        as_gguf(self.fetch()?)
    }

    pub fn gguf(&self) -> Outcome<Gguf> {
        Ok(Gguf::open(self.gguf_path()?)?)
    }

    /// Like [`Self::gguf`], but it may be a file that only drafts for a model.
    pub fn drafter(&self) -> Outcome<Gguf> {
        let path = self.fetch_by(self.model.clone(), |hub, name, progress| {
            hub.fetch_drafter(name, check_convertible, progress)
        })?;
        Ok(Gguf::open(as_gguf(path)?)?)
    }

    pub fn open(&self) -> Outcome<Model> {
        Ok(Model::from_gguf(self.gguf()?)?)
    }

    /// Opens the model for a command that writes `output`, which must be none of its files.
    pub fn open_for_output(&self, output: &Path) -> Outcome<Model> {
        let path = self.fetch()?;
        check_output(output, [&path])?;
        let file = Gguf::open(as_gguf(path)?)?;
        check_output(output, file.parts())?;
        Ok(Model::from_gguf(file)?)
    }
}

/// Enough of a file to tell its format. Nothing, if it is no regular file or cannot be read.
pub fn first_bytes(path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    if path.is_file() {
        File::open(path).and_then(|file| file.take(256).read_to_end(&mut bytes)).ok();
    }
    bytes
}

fn check_convertible(folder: &Path) -> vkgraph::Result<()> {
    check_config(folder.join("config.json"))?;
    if folder.join("tokenizer.json").exists() {
        return Ok(());
    }
    Err(Error::Unsupported("the checkpoint has no tokenizer.json, which conversion needs".into()))
}

fn as_gguf(path: PathBuf) -> Outcome<PathBuf> {
    if !path.is_dir() {
        return Ok(path);
    }
    let mut bar = ByteProgress::default();
    let progress = |done, total| bar.report("converting to GGUF", done, total);
    Ok(convert_cached(&path, converted_folder()?, progress)?)
}

fn converted_folder() -> Outcome<PathBuf> {
    let cache = Cache::Default.folder().ok_or_else(|| {
        Failure::Error("there is no folder for converted models; set VKGRAPH_CACHE_DIR".into())
    })?;
    Ok(cache.join("converted"))
}
