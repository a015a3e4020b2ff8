//! Keeps the GGUF files that checkpoints were converted to.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::checkpoint::convert;
use super::file_type::FileType;
use crate::formats::{checkpoint_files, remove_abandoned_parts, stamp};
use crate::{Error, Result};

/// The path of an F16 GGUF file of `checkpoint`, in the folder `cache`.
///
/// The file is kept, and is made again when one of the checkpoint's files changes or the running
/// program does, whose converter may differ.
///
/// # Errors
/// Those of [`convert`].
pub fn convert_cached(
    checkpoint: impl AsRef<Path>,
    cache: impl AsRef<Path>,
    progress: impl FnMut(u64, u64),
) -> Result<PathBuf> {
    let (checkpoint, folder) = (checkpoint.as_ref(), cache.as_ref());
    let checkpoint = checkpoint.canonicalize().map_err(Error::io(checkpoint))?;
    let prefix = format!("{:016x}-", hash(&checkpoint));
    let sources = checkpoint_files(&checkpoint).into_iter().chain(env::current_exe());
    let stamps: Vec<_> = sources.map(|path| (stamp(&path), path)).collect();
    let version = hash(&(env!("CARGO_PKG_VERSION"), stamps));
    let path = folder.join(format!("{prefix}{version:016x}.gguf"));
    if path.is_file() {
        remove_abandoned_parts(folder);
        return Ok(path);
    }
    fs::create_dir_all(folder).map_err(Error::io(folder))?;
    convert(&checkpoint, &path, FileType::F16, progress)?;
    for entry in fs::read_dir(folder).map_err(Error::io(folder))?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(&prefix) && entry.path() != path {
            // An outdated conversion that cannot be removed only wastes space.
            fs::remove_file(entry.path()).ok();
        }
    }
    Ok(path)
}

fn hash(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
