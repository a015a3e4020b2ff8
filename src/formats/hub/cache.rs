//! One repository's folder in the Hugging Face cache.
//!
//! ```text
//! .locks/models--owner--repo/HASH.lock    held while that blob is downloaded
//! models--owner--repo/
//!     blobs/HASH[.incomplete]             contents
//!     snapshots/COMMIT/PATH               links to blobs
//!     refs/main                           a commit
//!     vkgraph/COMMIT.json                 the hub's file listing, so that it is asked only once
//!     vkgraph/verified/HASH               the stamp of a file that had this hash
//! ```

use std::cmp::Reverse;
#[cfg(unix)]
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::name::{ModelName, RepoFile, is_hash, is_safe_path};
use crate::error::{Error, Result};
use crate::formats::atomic::write_atomically;
use crate::formats::mapping::map;

pub(super) struct RepoCache {
    root: PathBuf,
    folder: PathBuf,
    locks: PathBuf,
    symlinks: bool,
}

impl RepoCache {
    pub fn new(root: &Path, name: &ModelName, symlinks: bool) -> Self {
        let folder = format!("models--{}", name.repo.replace('/', "--"));
        let locks = root.join(".locks").join(&folder);
        Self { root: root.to_owned(), folder: root.join(folder), locks, symlinks }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blobs(&self) -> PathBuf {
        self.folder.join("blobs")
    }

    pub fn records(&self) -> PathBuf {
        self.folder.join("vkgraph").join("verified")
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

    /// A listing of what a snapshot holds, without hashes. A link whose blob is gone is listed
    /// too, so that the model is not taken for one that never had the file.
    pub fn present_files(&self, commit: &str) -> Vec<RepoFile> {
        let mut files = Vec::new();
        let mut folders = vec![(self.snapshot(commit), String::new())];
        while let Some((folder, prefix)) = folders.pop() {
            for entry in entries(&folder) {
                let path = format!("{prefix}{}", entry.file_name().to_string_lossy());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push((entry.path(), path + "/"));
                } else if is_safe_path(&path) {
                    let size = fs::metadata(entry.path()).map_or(0, |target| target.len());
                    files.push(RepoFile { path, size, hash: String::new() });
                }
            }
        }
        files
    }

    /// Makes a finished blob appear in a snapshot, in the cheapest way that the file system has.
    pub fn link(&self, commit: &str, file: &RepoFile) -> Result<()> {
        let blob = self.blobs().join(&file.hash);
        let path = file.path_in(&self.snapshot(commit));
        // Relative, so that the cache can be moved.
        let target =
            format!("{}blobs/{}", "../".repeat(file.path.split('/').count() + 1), file.hash);
        if self.symlinks && replace(&path, |link| symlink(&target, link)).is_ok() {
            return Ok(());
        }
        // Python may have made the blob itself a relative link.
        replace(&path, |link| fs::hard_link(blob.canonicalize()?, link))
            .or_else(|_| write_atomically(&path, &map(&blob)?))
    }

    /// Removes a blob, and the file that it links to if Python keeps that for several repositories.
    pub fn remove_blob(&self, blob: &Path) -> Result<()> {
        let is_in_cache =
            |path: &PathBuf| self.root.canonicalize().is_ok_and(|it| path.starts_with(it));
        for path in blob.canonicalize().ok().filter(is_in_cache).into_iter().chain([blob.into()]) {
            if let Err(cause) = fs::remove_file(&path)
                && cause.kind() != io::ErrorKind::NotFound
            {
                return Err(Error::format(
                    &path,
                    format!("it is damaged, and cannot be removed: {cause}"),
                ));
            }
        }
        Ok(())
    }
}

#[cfg(not(unix))]
fn symlink(_target: &str, _link: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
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

/// Has `create` make a link under a temporary name, then renames it to `path`.
fn replace(path: &Path, create: impl FnMut(&Path) -> io::Result<()>) -> Result<()> {
    let made = tempfile::Builder::new().make_in(create_parent(path)?, create);
    made.and_then(|temporary| Ok(temporary.persist(path)?)).map_err(Error::io(path))
}
