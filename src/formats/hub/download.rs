//! Brings one file into the cache: locked, resumed, checked, and only then given its name.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use super::cache::{RepoCache, create_parent, entries};
use super::client::{Client, Failure, GATED, Response, header};
use super::name::{RepoFile, is_hash};
use super::progress::{Progress, Reporter};
use super::verify::{Verifier, is_intact};
use crate::error::{Error, Result};
use crate::formats::identity::stamp;

const LOCK_POLL: Duration = Duration::from_millis(100);
const CHUNK_BYTES: usize = 256 << 10;
/// A file that arrives damaged so many times is given up.
const DOWNLOADS: usize = 3;

/// Makes `file` appear in the snapshot of `commit`.
pub(super) fn download(
    client: &Client,
    cache: &RepoCache,
    verifier: &Verifier,
    commit: &str,
    file: &RepoFile,
    report: Reporter,
) -> Result<()> {
    let path = file.path_in(&cache.snapshot(commit));
    if verifier.holds(&path, file, report)? {
        return Ok(());
    }
    if file.hash.starts_with('*') {
        // The hub masks the hashes of files that the caller may not read.
        return Err(client.error(GATED));
    } else if !is_hash(&file.hash) {
        return Err(client.error(&format!("the hub gave an invalid hash for {}", file.path)));
    }

    let record = |path: &Path| stamp(path).inspect(|stamp| verifier.record(&file.hash, stamp));
    let blob = cache.blobs().join(&file.hash);
    if !verifier.holds(&blob, file, report)? {
        let _lock = lock(client, cache, file, &mut unfinished(file, report))?;
        if !verifier.holds(&blob, file, report)? {
            download_blob(client, commit, file, &blob, report)?;
            record(&blob);
        }
        report(Progress::of(file, file.size));
    }
    cache.link(commit, file)?;
    // A hard link or a copy has another stamp than the blob had.
    record(&path);
    Ok(())
}

fn download_blob(
    client: &Client,
    commit: &str,
    file: &RepoFile,
    blob: &Path,
    report: Reporter,
) -> Result<()> {
    for _ in 0..DOWNLOADS {
        let mut partial = Partial::open(blob.with_extension("incomplete"), file.size)?;
        unfinished(file, report)(partial.len);
        client.retry(|| partial.complete(client, commit, file, &mut unfinished(file, report)))?;
        // Read back, so that what earlier runs wrote is checked too.
        if is_intact(&partial.path, file, report)? {
            return partial.rename(blob);
        }
        partial.remove()?;
        tracing::warn!("the download of {} is damaged, and was discarded", file.path);
    }
    let kind = if file.hash.len() == 64 { "SHA-256" } else { "Git" };
    Err(client.error(&format!(
        "{} did not have its listed {kind} hash in {DOWNLOADS} downloads; the mirror or a proxy \
         damages it",
        file.path
    )))
}

/// Reports the bytes on disk, except the last: a download is done only once it is verified.
fn unfinished(file: &RepoFile, report: Reporter) -> impl FnMut(u64) {
    move |done| {
        if done < file.size {
            report(Progress::of(file, done));
        }
    }
}

/// Takes the blob's lock. While another process has it, reports that one's progress, and waits for
/// as long as there is some.
fn lock(
    client: &Client,
    cache: &RepoCache,
    file: &RepoFile,
    report: &mut dyn FnMut(u64),
) -> Result<File> {
    let path = cache.lock_path(&file.hash);
    let lock = open_for_writing(&path)?;
    let (mut seen, mut since) = (0, Instant::now());
    loop {
        match lock.try_lock() {
            Ok(()) => return Ok(lock),
            Err(TryLockError::WouldBlock) => thread::sleep(LOCK_POLL),
            // Some network file systems have no locks, which `Partial` can do without.
            Err(TryLockError::Error(_)) => return Ok(lock),
        }
        // Python puts a random word into the name of its partial file.
        let done = entries(&cache.blobs())
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(&file.hash))
            .filter_map(|entry| Some(fs::metadata(entry.path()).ok()?.len()))
            .sum();
        if done != seen {
            (seen, since) = (done, Instant::now());
            report(done);
        } else if since.elapsed() > client.patience() {
            let message = format!("a stalled process holds {}; end it first", path.display());
            return Err(client.error(&message));
        }
    }
}

fn open_for_writing(path: &Path) -> Result<File> {
    create_parent(path)?;
    File::options().write(true).create(true).truncate(false).open(path).map_err(Error::io(path))
}

/// The first `len` bytes of a blob. It is named by its content and each byte is written at its own
/// offset, so it does not matter which run, or how many at once, wrote them.
struct Partial {
    path: PathBuf,
    file: File,
    len: u64,
}

impl Partial {
    fn open(path: PathBuf, size: u64) -> Result<Self> {
        let file = open_for_writing(&path)?;
        let len = file.metadata().map_err(Error::io(&path))?.len();
        let mut partial = Self { path, file, len };
        if len > size {
            partial.clear()?;
        }
        Ok(partial)
    }

    fn clear(&mut self) -> Result<()> {
        self.len = 0;
        self.file.set_len(0).map_err(Error::io(&self.path))
    }

    /// One attempt to get the rest.
    fn complete(
        &mut self,
        client: &Client,
        commit: &str,
        file: &RepoFile,
        report: &mut dyn FnMut(u64),
    ) -> Result<(), Failure> {
        let RepoFile { path, size, .. } = file;
        let before = self.len;
        if before == *size {
            return Ok(());
        }
        let response = client.get_file(commit, path, before)?;
        let wrong_size =
            || client.error(&format!("{path} is not served at its listed {size} bytes"));
        let mut position = match extent(&response) {
            Some((start, total)) if start <= before && total.is_none_or(|n| n == *size) => start,
            _ => return Err(wrong_size().into()),
        };
        self.file.seek(SeekFrom::Start(position)).map_err(Error::io(&self.path))?;

        let is_range = response.status() == 206;
        let mut body = response.into_body().into_reader();
        let mut chunk = vec![0; CHUNK_BYTES];
        let cause = loop {
            let count = match body.read(&mut chunk) {
                Ok(0) if position == *size => return Ok(()),
                // A whole body that ends in good order but too soon may be some other document.
                Ok(0) if !is_range => break None,
                Ok(0) => break Some(io::ErrorKind::UnexpectedEof.into()),
                Ok(count) if count as u64 > size - position => break None,
                Ok(count) => count,
                Err(error) => break Some(error),
            };
            self.file.write_all(&chunk[..count]).map_err(Error::io(&self.path))?;
            position += count as u64;
            self.len = self.len.max(position);
            report(self.len);
        };
        Err(match cause {
            None => {
                self.clear()?;
                wrong_size().into()
            }
            Some(_) if self.len > before => Failure::Interrupted,
            Some(cause) => {
                let message = format!("{path} broke off at {position} of {size} bytes ({cause})");
                Failure::Passing(message, None)
            }
        })
    }

    fn remove(self) -> Result<()> {
        drop(self.file);
        fs::remove_file(&self.path).map_err(Error::io(&self.path))
    }

    fn rename(self, blob: &Path) -> Result<()> {
        self.file.sync_all().map_err(Error::io(&self.path))?;
        drop(self.file);
        match fs::rename(&self.path, blob) {
            // Without locks, another process may have got here first.
            Err(_) if blob.is_file() && !self.path.exists() => Ok(()),
            renamed => renamed.map_err(Error::io(blob)),
        }
    }
}

/// Where in the file a response starts, and the file's size if the response tells it.
fn extent(response: &Response) -> Option<(u64, Option<u64>)> {
    if response.status() != 206 {
        return Some((0, response.body().content_length()));
    }
    let (range, total) =
        header(response, "content-range")?.strip_prefix("bytes ")?.split_once('/')?;
    Some((range.split_once('-')?.0.parse().ok()?, total.parse().ok()))
}
