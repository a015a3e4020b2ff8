//! What a fetch tells its caller.

use super::name::RepoFile;

/// How far the work on one file has come. Only the last report of its download, and the last of
/// its verification, has `done == total`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The file's path in its repository.
    pub file: &'a str,
    /// Bytes on disk, with those of earlier, interrupted downloads; or else bytes hashed.
    pub done: u64,
    /// The file's size in bytes.
    pub total: u64,
    /// Whether the file is being hashed, and not downloaded. Only large files report that.
    pub verifying: bool,
}

impl<'a> Progress<'a> {
    pub(super) fn of(file: &'a RepoFile, done: u64) -> Self {
        Self { file: &file.path, done, total: file.size, verifying: false }
    }
}

pub(super) type Reporter<'a> = &'a mut dyn FnMut(Progress);
