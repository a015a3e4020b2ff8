//! Files that appear whole or not at all.
//!
//! Until it is whole, a file is called `.vkgraph-*.part` and is locked. A part without a lock was
//! left by a process that was killed.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use tempfile::TempPath;

use crate::error::{Error, Result};

const PREFIX: &str = ".vkgraph-";
const SUFFIX: &str = ".part";
/// Where there are no locks, a part that has not changed for so long is abandoned.
const LONGEST_PAUSE: Duration = Duration::from_hours(24);

/// The parts that this process is writing.
fn open_parts() -> MutexGuard<'static, Vec<Weak<TempPath>>> {
    static PARTS: Mutex<Vec<Weak<TempPath>>> = Mutex::new(Vec::new());
    PARTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A file that is written beside its destination, and takes that name on [`Self::commit`].
///
/// Until then an older file of the name stays whole. Dropping removes what was written. If the
/// process is killed, the next `AtomicFile` in the same folder removes it.
#[derive(Debug)]
pub struct AtomicFile {
    path: PathBuf,
    out: BufWriter<File>,
    part: Arc<TempPath>,
}

impl AtomicFile {
    /// Starts an empty file, with the permissions of the one that it will replace.
    ///
    /// # Errors
    /// If `path` is a folder or a device, or its folder cannot be written.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let old = fs::metadata(path).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(Error::format(path, "this is a folder or a device; name a file to write"));
        }
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        let folder = folder.unwrap_or(Path::new("."));
        remove_abandoned_parts(folder);

        let mut parts = open_parts();
        let made =
            tempfile::Builder::new().prefix(PREFIX).suffix(SUFFIX).make_in(folder, create_locked);
        let (file, part) = made.map_err(Error::io(path))?.into_parts();
        let part = Arc::new(part);
        parts.retain(|part| part.strong_count() > 0);
        parts.push(Arc::downgrade(&part));
        if let Some(old) = old {
            // Some file systems keep no permissions, which is no reason to fail.
            file.set_permissions(old.permissions()).ok();
        }
        Ok(Self { path: path.to_owned(), out: BufWriter::new(file), part })
    }

    /// Appends bytes.
    ///
    /// # Errors
    /// [`Error::Io`], as when the disk is full.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.out.write_all(bytes).map_err(Error::io(&self.path))
    }

    /// Waits until the data is on the disk, and then gives the file its name.
    ///
    /// # Errors
    /// [`Error::Io`], after which the older file is as it was.
    pub fn commit(mut self) -> Result<()> {
        let synced = self.out.flush().and_then(|()| self.out.get_ref().sync_all());
        synced.and_then(|()| fs::rename(&*self.part, &self.path)).map_err(Error::io(&self.path))
    }

    /// Removes every file that this process has not yet committed. Call it before exiting in a
    /// way that drops nothing, as on Ctrl-C.
    pub fn discard_all() {
        for part in open_parts().iter().filter_map(Weak::upgrade) {
            fs::remove_file(&*part).ok();
        }
    }
}

/// Like [`fs::write`], but a failure or a crash leaves the old file whole.
///
/// # Errors
/// Those of [`AtomicFile`].
pub fn write_atomically(path: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
    let mut file = AtomicFile::create(path)?;
    file.write(bytes)?;
    file.commit()
}

fn create_locked(path: &Path) -> io::Result<File> {
    let file = File::create_new(path)?;
    // Until it is locked, another process can take it for abandoned. Then try another name.
    if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) || !path.exists() {
        return Err(io::ErrorKind::AlreadyExists.into());
    }
    Ok(file)
}

/// Removes the parts that killed processes left in `folder`. A failure only wastes space.
pub(crate) fn remove_abandoned_parts(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let is_part = |name: &str| name.starts_with(PREFIX) && name.ends_with(SUFFIX);
        if entry.file_name().to_str().is_some_and(is_part)
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(file) = File::open(entry.path())
        {
            let pause = || file.metadata().and_then(|it| it.modified()).ok()?.elapsed().ok();
            let is_abandoned = match file.try_lock_shared() {
                Ok(()) => true,
                Err(TryLockError::WouldBlock) => false,
                Err(TryLockError::Error(_)) => pause() > Some(LONGEST_PAUSE),
            };
            if is_abandoned {
                fs::remove_file(entry.path()).ok();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_old_file_stays_until_commit_and_nothing_is_left_behind() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        write_atomically(&path, b"old").unwrap();

        let mut abandoned = AtomicFile::create(&path).unwrap();
        abandoned.write(&[1; 100_000]).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"old");
        drop(abandoned);
        assert_eq!(fs::read(&path).unwrap(), b"old");

        write_atomically(&path, b"new").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_write_removes_abandoned_parts_and_spares_those_in_use() {
        let folder = tempfile::tempdir().unwrap();
        let [abandoned, foreign, done] =
            [".vkgraph-abc123.part", "film.part", "done"].map(|name| folder.path().join(name));
        let in_use = AtomicFile::create(&done).unwrap();
        fs::write(&abandoned, "a").unwrap();
        fs::write(&foreign, "b").unwrap();

        drop(AtomicFile::create(&done).unwrap());
        in_use.commit().unwrap();
        assert!(!abandoned.exists() && foreign.exists() && done.exists());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }

    #[test]
    fn permissions_are_those_of_an_ordinary_file() {
        let folder = tempfile::tempdir().unwrap();
        let [ordinary, atomic] = ["ordinary", "atomic"].map(|name| folder.path().join(name));
        fs::write(&ordinary, b"").unwrap();
        write_atomically(&atomic, b"").unwrap();
        let permissions = |path| fs::metadata(path).unwrap().permissions();
        assert_eq!(permissions(&atomic), permissions(&ordinary));
    }

    #[test]
    fn a_bad_destination_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let error = |path: &Path| write_atomically(path, b"").unwrap_err().to_string();
        assert!(error(folder.path()).contains("a folder"));
        assert!(error(&folder.path().join("missing/file")).contains("missing"));
    }
}
