//! Keeps the GGUF files that checkpoints were converted to.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::formats::{checkpoint_files, remove_abandoned_parts, stamp};
use crate::llm::convert::{FileType, convert};

/// The F16 GGUF file of the folder `checkpoint`, in `cache`. It is converted if it has not been,
/// or if the checkpoint or this program has changed since.
pub fn converted(
    checkpoint: &Path,
    cache: &Path,
    progress: impl FnMut(u64, u64),
) -> Result<PathBuf> {
    let checkpoint = checkpoint.canonicalize().map_err(Error::io(checkpoint))?;
    let folder = cache.join("converted");
    let prefix = format!("{:016x}-", hash(&checkpoint));
    let stamps: Vec<_> =
        checkpoint_files(&checkpoint).into_iter().map(|it| (stamp(&it), it)).collect();
    let version = hash(&(env!("CARGO_PKG_VERSION"), stamps));
    let path = folder.join(format!("{prefix}{version:016x}.gguf"));
    if path.is_file() {
        remove_abandoned_parts(&folder);
        return Ok(path);
    }
    fs::create_dir_all(&folder).map_err(Error::io(&folder))?;
    convert(&checkpoint, &path, FileType::F16, progress)?;
    for entry in fs::read_dir(&folder).map_err(Error::io(&folder))?.flatten() {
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
