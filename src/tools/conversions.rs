//! Keeps the GGUF files that checkpoints were converted to.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use crate::convert::{FileType, convert};
use crate::error::{Error, Result};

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
    let version = hash(&(env!("CARGO_PKG_VERSION"), stamps(&checkpoint)?));
    let path = folder.join(format!("{prefix}{version:016x}.gguf"));
    if path.is_file() {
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

/// Something of each file that changes when its contents do, without reading gigabytes.
fn stamps(folder: &Path) -> Result<Vec<impl Hash>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).map_err(Error::io(folder))? {
        let path = entry.map_err(Error::io(folder))?.path();
        // Some models keep settings one level down, such as `1_Pooling/config.json`.
        paths.extend([path.join("config.json"), path]);
    }
    paths.sort();
    let stamp = |path: PathBuf| {
        let file = fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
        // Unlike the time of modification, this one cannot be carried over by a copy.
        #[cfg(unix)]
        let changed = {
            use std::os::unix::fs::MetadataExt;
            (file.ctime(), file.ctime_nsec())
        };
        #[cfg(not(unix))]
        let changed = file.created().ok();
        Some((path, file.len(), file.modified().ok(), changed))
    };
    Ok(paths.into_iter().filter_map(stamp).collect())
}

fn hash(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
