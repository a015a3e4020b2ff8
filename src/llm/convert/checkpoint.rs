//! The steps of a conversion.

use std::path::Path;

use super::config::Config;
use super::file_type::FileType;
use super::model::Model;
use super::pooling::Pipeline;
use super::{architectures, nested, projector, ranking, tokenizer};
use crate::files::{Safetensors, check_output};
use crate::gguf::Writer;
use crate::{Error, Result, TensorInfo};

/// Writes the model in the folder `checkpoint` to the file `out`.
///
/// The folder holds `config.json`, `tokenizer.json` and safetensors weights, whole or in shards.
/// `progress` is told how many bytes of tensors have been written, and how many there will be. An
/// older `out` stays whole until the new one is.
///
/// # Errors
/// If a file is missing or damaged, if `out` cannot be written or is a file of the checkpoint, or
/// if GGUF cannot express a setting or a tensor, which the error then names.
pub fn convert(
    checkpoint: impl AsRef<Path>,
    out: impl AsRef<Path>,
    file_type: FileType,
    progress: impl FnMut(u64, u64),
) -> Result<()> {
    let folder = checkpoint.as_ref();
    if !folder.metadata().map_err(Error::io(folder))?.is_dir() {
        let message = "this is a file; name the folder that holds a checkpoint's config.json";
        return Err(Error::format(folder, message));
    }
    check_output(out.as_ref(), [folder])?;
    let config = nested::language_model(Config::open(&folder.join("config.json"))?)?;
    let architecture = architectures::find(&config)?;
    let weights = Safetensors::open(folder)?;
    let name = model_name(folder);
    let ranks_by_token = ranking::is_qwen3_reranker(&config, &name);
    let pipeline = if ranks_by_token { Pipeline::default() } else { Pipeline::read(folder)? };
    let mut model = architecture.describe(&config, Some(&weights), pipeline.pools())?;

    let metadata = &mut model.metadata;
    metadata.insert("general.name", name);
    tokenizer::describe(folder, &config, metadata)?;
    pipeline.describe(&mut model)?;
    if ranks_by_token {
        ranking::qwen3_reranker(&mut model)?;
    }
    config.check_all_read()?;
    write(model, &weights, out.as_ref(), file_type, progress)
}

/// Whether the model in the folder `checkpoint` has a vision tower.
///
/// # Errors
/// If its `config.json` cannot be read.
pub fn has_projector(checkpoint: impl AsRef<Path>) -> Result<bool> {
    Ok(Config::open(&checkpoint.as_ref().join("config.json"))?.get("vision_config").is_some())
}

/// Like [`convert`], for the checkpoint's vision tower, which becomes an `mmproj` file. The folder
/// also needs the settings of the image processor. A quantized `file_type` gives `F16`.
///
/// # Errors
/// As for [`convert`].
pub fn convert_projector(
    checkpoint: impl AsRef<Path>,
    out: impl AsRef<Path>,
    file_type: FileType,
    progress: impl FnMut(u64, u64),
) -> Result<()> {
    let folder = checkpoint.as_ref();
    check_output(out.as_ref(), [folder])?;
    let config = Config::open(&folder.join("config.json"))?;
    let (tower, weights) = (nested::vision_tower(&config)?, Safetensors::open(folder)?);
    let mut model = projector::describe(folder, &config, &tower, &weights)?;
    model.metadata.insert("general.name", model_name(folder));
    write(model, &weights, out.as_ref(), file_type.of_projector(), progress)
}

fn write(
    mut model: Model,
    weights: &Safetensors,
    out: &Path,
    file_type: FileType,
    mut progress: impl FnMut(u64, u64),
) -> Result<()> {
    model.metadata.insert("general.file_type", file_type.gguf_id());
    model.metadata.insert("general.quantization_version", 2_u32);
    let tensors: Vec<_> = (model.recipes.iter())
        .map(|recipe| {
            TensorInfo::new(&recipe.name, file_type.choose(recipe, &model), &recipe.shape)
        })
        .collect();
    let total = tensors.iter().map(|tensor| tensor.bytes() as u64).sum();
    let mut writer = Writer::create(out, &model.metadata, &tensors)?;
    let mut done = 0;
    for (recipe, tensor) in model.recipes.iter().zip(&tensors) {
        recipe.encode(weights, tensor.dtype, |bytes| {
            writer.write(bytes)?;
            done += bytes.len() as u64;
            progress(done, total);
            Ok(())
        })?;
    }
    writer.finish()
}

/// Makes those checks of [`convert`] that need only `config.json`, and so can run before the
/// weights are downloaded.
///
/// # Errors
/// For an unknown architecture, quantized weights, or a setting that GGUF cannot express.
pub fn check_config(path: impl AsRef<Path>) -> Result<()> {
    let config = nested::language_model(Config::open(path.as_ref())?)?;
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
