//! Checks files against the hashes that name them.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::cache::{RepoCache, create_parent};
use super::name::{RepoFile, is_hash};
use super::progress::{Progress, Reporter};
use crate::error::{Error, Result};
use crate::formats::identity::{is_same_file, stamp};

/// Smaller files are hashed too fast for a report to be of use.
const LEAST_REPORTED_BYTES: u64 = 16 << 20;

/// Whether the file at `path` has the listed size and hash: the SHA-256 of a large file, or the
/// id that Git gives a small one.
pub(super) fn is_intact(path: &Path, file: &RepoFile, report: Reporter) -> Result<bool> {
    let mut content = File::open(path).map_err(Error::io(path))?;
    if content.metadata().map_err(Error::io(path))?.len() != file.size {
        return Ok(false);
    }
    let is_git_blob = file.hash.len() == 40;
    let mut hasher = Context::new(if is_git_blob { &SHA1_FOR_LEGACY_USE_ONLY } else { &SHA256 });
    if is_git_blob {
        hasher.update(format!("blob {}\0", file.size).as_bytes());
    }
    let (mut chunk, mut done) = (vec![0; 1 << 20], 0);
    while let count @ 1.. = content.read(&mut chunk).map_err(Error::io(path))? {
        hasher.update(&chunk[..count]);
        done += count as u64;
        if file.size >= LEAST_REPORTED_BYTES {
            report(Progress { verifying: true, ..Progress::of(file, done) });
        }
    }
    let hash: String = hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(hash.eq_ignore_ascii_case(&file.hash))
}

/// Judges the files in a repository's cache, whoever put them there. Each is hashed once, and
/// again only when it has changed.
pub(super) struct Verifier<'a> {
    cache: &'a RepoCache,
    /// Folders that hold, under its hash, the stamp of each file that passed. The first that can
    /// be written gets new ones.
    records: Vec<PathBuf>,
}

impl<'a> Verifier<'a> {
    /// `spare` takes the records of a cache that is read-only.
    pub fn new(cache: &'a RepoCache, spare: Option<&Path>) -> Self {
        Self {
            cache,
            records: [cache.records()].into_iter().chain(spare.map(Into::into)).collect(),
        }
    }

    /// Whether `path` holds `file`. A damaged blob is removed, so that no other program reads it.
    pub fn holds(&self, path: &Path, file: &RepoFile, report: Reporter) -> Result<bool> {
        let Some(before) = stamp(path) else { return Ok(false) };
        // Where the listing has no hash, the link to the blob tells it.
        let linked = || Some(fs::read_link(path).ok()?.file_name()?.to_str()?.to_owned());
        let mut hashes = [file.hash.clone()].into_iter().chain(linked());
        let Some(hash) = hashes.find(|hash| is_hash(hash)) else {
            return Ok(fs::metadata(path).is_ok_and(|found| found.len() == file.size));
        };
        let recorded = |folder: &PathBuf| fs::read_to_string(folder.join(&hash)).ok();
        if self.records.iter().filter_map(recorded).any(|record| record == before) {
            return Ok(true);
        }

        let file = RepoFile { hash, ..file.clone() };
        if is_intact(path, &file, report)? {
            self.record(&file.hash, &before);
            return Ok(true);
        }
        tracing::warn!("{} is damaged: it does not match its hash", path.display());
        let blob = self.cache.blobs().join(&file.hash);
        // Another process may have put a sound one in its place meanwhile.
        if is_same_file(path, &blob) && stamp(path) == Some(before) {
            self.cache.remove_blob(&blob)?;
        }
        Ok(false)
    }

    /// Notes that the file with this stamp has this hash. If that fails, it is only hashed again.
    pub fn record(&self, hash: &str, stamp: &str) {
        self.records
            .iter()
            .map(|folder| folder.join(hash))
            .find(|path| create_parent(path).is_ok() && fs::write(path, stamp).is_ok());
    }
}
