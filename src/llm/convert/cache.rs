//! Keeps the GGUF files that checkpoints were converted to.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::checkpoint::{convert, convert_projector};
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
    cached(checkpoint.as_ref(), cache.as_ref(), "", |checkpoint, out| {
        convert(checkpoint, out, FileType::F16, progress)
    })
}

/// Like [`convert_cached`], for the checkpoint's projector.
///
/// # Errors
/// Those of [`convert_projector`].
pub fn convert_projector_cached(
    checkpoint: impl AsRef<Path>,
    cache: impl AsRef<Path>,
    progress: impl FnMut(u64, u64),
) -> Result<PathBuf> {
    cached(checkpoint.as_ref(), cache.as_ref(), "mmproj-", |checkpoint, out| {
        convert_projector(checkpoint, out, FileType::F16, progress)
    })
}

fn cached(
    checkpoint: &Path,
    folder: &Path,
    kind: &str,
    write: impl FnOnce(&Path, &Path) -> Result<()>,
) -> Result<PathBuf> {
    let checkpoint = checkpoint.canonicalize().map_err(Error::io(checkpoint))?;
    let prefix = format!("{kind}{:016x}-", hash(&checkpoint));
    let sources = checkpoint_files(&checkpoint).into_iter().chain(env::current_exe());
    let stamps: Vec<_> = sources.map(|path| (stamp(&path), path)).collect();
    let version = hash(&(env!("CARGO_PKG_VERSION"), stamps));
    let path = folder.join(format!("{prefix}{version:016x}.gguf"));
    if path.is_file() {
        remove_abandoned_parts(folder);
        return Ok(path);
    }
    fs::create_dir_all(folder).map_err(Error::io(folder))?;
    write(&checkpoint, &path)?;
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
