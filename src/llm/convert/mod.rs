//! Converts a Hugging Face checkpoint to a GGUF file that vkgraph and llama.cpp both run.
//!
//! ```no_run
//! use vkgraph::convert::{FileType, convert};
//!
//! convert("SmolLM2-135M-Instruct", "smollm2.gguf", FileType::Q8_0, |done, total| {
//!     eprint!("\r{done} of {total} bytes");
//! })?;
//! # Ok::<(), vkgraph::Error>(())
//! ```

mod architectures;
mod config;
mod file_type;
mod generation;
mod model;
mod pooling;
mod pre_tokenizer;
mod recipe;
mod rope;
mod tokenizer;

use std::path::Path;

use crate::dtype::TensorInfo;
use crate::error::{Error, Result};
use crate::formats::gguf::Writer;
use crate::formats::{Safetensors, check_output};
use config::Config;
pub use file_type::FileType;
use pooling::Pipeline;

/// Writes the model in the folder `checkpoint` to the file `out`.
///
/// The folder holds `config.json`, `tokenizer.json` and safetensors weights, whole or in shards.
/// A setting or a tensor that the file could not express is an error that names it. `progress`
/// is told how many bytes of tensors have been written, and how many there will be. An older
/// `out` stays whole until the new one is.
pub fn convert(
    checkpoint: impl AsRef<Path>,
    out: impl AsRef<Path>,
    file_type: FileType,
    mut progress: impl FnMut(u64, u64),
) -> Result<()> {
    let folder = checkpoint.as_ref();
    if !folder.metadata().map_err(Error::io(folder))?.is_dir() {
        let message = "this is a file; name the folder that holds a checkpoint's config.json";
        return Err(Error::format(folder, message));
    }
    check_output(out.as_ref(), [folder])?;
    let config = Config::open(&folder.join("config.json"))?;
    let architecture = architectures::find(&config)?;
    let weights = Safetensors::open(folder)?;
    let pipeline = Pipeline::read(folder)?;
    let mut model = architecture.describe(&config, Some(&weights), pipeline.pools())?;
    pipeline.describe(&mut model)?;

    let metadata = &mut model.metadata;
    metadata.insert("general.name", model_name(folder));
    metadata.insert("general.file_type", file_type.gguf_id());
    metadata.insert("general.quantization_version", 2_u32);
    tokenizer::describe(folder, &config, metadata)?;
    config.check_all_read()?;

    let tensors: Vec<_> = (model.recipes.iter())
        .map(|recipe| {
            TensorInfo::new(&recipe.name, file_type.choose(recipe, &model), &recipe.shape)
        })
        .collect();
    let total = tensors.iter().map(|tensor| tensor.bytes() as u64).sum();
    let mut writer = Writer::create(out, &model.metadata, &tensors)?;
    let mut done = 0;
    for (recipe, tensor) in model.recipes.iter().zip(&tensors) {
        recipe.encode(&weights, tensor.dtype, |bytes| {
            writer.write(bytes)?;
            done += bytes.len() as u64;
            progress(done, total);
            Ok(())
        })?;
    }
    writer.finish()
}

/// Refuses what [`convert`] would refuse for the sake of this `config.json` alone: an unknown
/// architecture, quantized weights, or a setting that GGUF cannot express. It reads no other file,
/// so it can run before the weights are downloaded.
pub fn check_config(path: impl AsRef<Path>) -> Result<()> {
    let config = Config::open(path.as_ref())?;
    architectures::find(&config)?.describe(&config, None, false)?;
    tokenizer::dismiss_ids(&config);
    config.check_all_read()
}

/// The folder's name or, in the hub's cache (`models--OWNER--NAME/snapshots/COMMIT`), the
/// repository's.
fn model_name(folder: &Path) -> String {
    let folder = folder.canonicalize().unwrap_or_else(|_| folder.to_owned());
    let names: Vec<_> = folder.iter().map(|name| name.to_string_lossy()).collect();
    match &names[..] {
        [.., repository, snapshots, _] if snapshots == "snapshots" => {
            repository.rsplit("--").next().unwrap_or_default().to_owned()
        }
        _ => names.last().map(|name| name.to_string()).unwrap_or_default(),
    }
}
