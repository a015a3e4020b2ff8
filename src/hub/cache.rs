//! One repository's folder in the Hugging Face cache.
//!
//! ```text
//! .locks/models--owner--repo/HASH.lock    held while that blob is downloaded
//! models--owner--repo/
//!     blobs/HASH[.incomplete]             contents
//!     snapshots/COMMIT/PATH               links to blobs
//!     refs/main                           a commit
//!     vkgraph/COMMIT.json                 the hub's file listing, so that it is asked only once
//! ```

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::name::{ModelName, RepoFile, is_hash, is_safe_path};
use crate::error::{Error, Result};
use crate::files::write_atomically;

pub(super) struct RepoCache {
    folder: PathBuf,
    locks: PathBuf,
}

impl RepoCache {
    pub fn new(root: &Path, name: &ModelName) -> Self {
        let folder = format!("models--{}", name.repo.replace('/', "--"));
        Self { folder: root.join(&folder), locks: root.join(".locks").join(folder) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blobs(&self) -> PathBuf {
        self.folder.join("blobs")
    }

    pub fn lock_path(&self, hash: &str) -> PathBuf {
        self.locks.join(format!("{hash}.lock"))
    }

    fn ref_path(&self) -> PathBuf {
        self.folder.join("refs").join("main")
    }

    fn listing_path(&self, commit: &str) -> PathBuf {
        self.folder.join("vkgraph").join(format!("{commit}.json"))
    }

    pub fn main_commit(&self) -> Option<String> {
        let text = fs::read_to_string(self.ref_path()).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_hash(commit))
    }

    pub fn set_main(&self, commit: &str, files: &[RepoFile]) -> Result<()> {
        let write = |path: &Path, text: &str| {
            create_parent(path).and_then(|_| write_atomically(path, text.as_bytes()))
        };
        write(&self.listing_path(commit), &serde_json::json!(files).to_string())?;
        write(&self.ref_path(), commit)
    }

    pub fn saved_listing(&self, commit: &str) -> Option<Vec<RepoFile>> {
        let json = fs::read(self.listing_path(commit)).ok()?;
        let files: Vec<RepoFile> = serde_json::from_slice(&json).ok()?;
        files.iter().all(|file| is_safe_path(&file.path)).then_some(files)
    }

    /// The commits that have a snapshot: that of `main` first, then the most recently changed.
    pub fn commits(&self) -> Vec<String> {
        let mut commits: Vec<_> = entries(&self.folder.join("snapshots"))
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect();
        let main = self.main_commit();
        commits.sort_by_cached_key(|commit| {
            let changed = fs::metadata(self.snapshot(commit)).and_then(|m| m.modified()).ok();
            Reverse((Some(commit) == main.as_ref(), changed))
        });
        commits
    }

    /// A listing of what a snapshot holds, without hashes.
    pub fn present_files(&self, commit: &str) -> Vec<RepoFile> {
        let mut files = Vec::new();
        let mut folders = vec![(self.snapshot(commit), String::new())];
        while let Some((folder, prefix)) = folders.pop() {
            for entry in entries(&folder) {
                let path = format!("{prefix}{}", entry.file_name().to_string_lossy());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push((entry.path(), path + "/"));
                } else if let Ok(target) = fs::metadata(entry.path())
                    && is_safe_path(&path)
                {
                    files.push(RepoFile { path, size: target.len(), hash: String::new() });
                }
            }
        }
        files
    }

    /// Makes a finished blob appear in a snapshot, in the cheapest way that the file system has.
    pub fn link(&self, commit: &str, file: &RepoFile) -> Result<()> {
        let blob = self.blobs().join(&file.hash);
        replace(&file.path_in(&self.snapshot(commit)), |link| {
            #[cfg(unix)]
            {
                // Relative, so that the cache can be moved.
                let up = "../".repeat(file.path.split('/').count() + 1);
                if std::os::unix::fs::symlink(format!("{up}blobs/{}", file.hash), link).is_ok() {
                    return Ok(());
                }
            }
            fs::hard_link(&blob, link).or_else(|_| fs::copy(&blob, link).map(drop))
        })
    }
}

pub(super) fn has_size(path: &Path, size: u64) -> bool {
    fs::metadata(path).is_ok_and(|metadata| metadata.is_file() && metadata.len() == size)
}

/// The entries of a folder; none if it cannot be read.
pub(super) fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// Creates the folder that `path` is in, and returns it.
pub(super) fn create_parent(path: &Path) -> Result<&Path> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).map_err(Error::io(parent))?;
    Ok(parent)
}

/// Has `create` make a file or link under a temporary name, then renames it to `path`.
fn replace(path: &Path, create: impl FnMut(&Path) -> io::Result<()>) -> Result<()> {
    let made = tempfile::Builder::new().make_in(create_parent(path)?, create);
    made.and_then(|temporary| Ok(temporary.persist(path)?)).map_err(Error::io(path))
}
