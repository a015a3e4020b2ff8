//! Files that appear whole or not at all.

use std::fs;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use super::part::Part;
use crate::error::{Error, Result};

/// A file that is written beside its destination, and takes that name on [`Self::commit`].
///
/// Until then an older file of the name stays whole. Dropping removes what was written.
#[derive(Debug)]
pub(crate) struct AtomicFile {
    path: PathBuf,
    out: BufWriter<Part>,
}

impl AtomicFile {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        let old = fs::metadata(path).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(Error::format(path, "this is a folder or a device; name a file to write"));
        }
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        let part = Part::create(folder.unwrap_or(Path::new("."))).map_err(Error::io(path))?;
        if let Some(old) = old {
            // Some file systems keep no permissions, which is no reason to fail.
            part.file.set_permissions(old.permissions()).ok();
        }
        Ok(Self { path: path.to_owned(), out: BufWriter::new(part) })
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.out.write_all(bytes).map_err(Error::io(&self.path))
    }

    /// Waits until the data is on the disk, and then gives the file its name.
    pub(crate) fn commit(self) -> Result<()> {
        let Self { path, out } = self;
        let part = out.into_inner().map_err(|failed| Error::io(&path)(failed.into_error()))?;
        part.file.sync_all().map_err(Error::io(&path))?;
        part.persist(&path).map_err(Error::io(&path))
    }
}

/// Like [`fs::write`], but a failure or a crash leaves the old file whole.
pub(crate) fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = AtomicFile::create(path)?;
    file.write(bytes)?;
    file.commit()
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
