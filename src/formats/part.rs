//! Files that are still being written, and must not outlive the process that writes them.
//!
//! Where the file system allows it, such a file has no name, and so goes with its process.
//! Elsewhere it is called `.vkgraph-*.part` and is locked, and one without a lock is abandoned.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tempfile::{NamedTempFile, TempPath};

const PREFIX: &str = ".vkgraph-";
const SUFFIX: &str = ".part";
/// Where there are no locks, a part that has not changed for so long is abandoned.
const LONGEST_PAUSE: Duration = Duration::from_hours(24);

/// The parts of this process that have a name.
static NAMED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn named() -> MutexGuard<'static, Vec<PathBuf>> {
    NAMED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A new file, which is removed unless it is [persisted](Self::persist).
#[derive(Debug)]
pub(super) struct Part {
    pub file: File,
    folder: PathBuf,
    name: Option<TempPath>,
}

impl Part {
    pub fn create(folder: &Path) -> io::Result<Self> {
        remove_abandoned_parts(folder);
        match unnamed::create(folder) {
            Ok(file) => Ok(Self { file, folder: folder.to_owned(), name: None }),
            Err(_) => Self::create_named(folder),
        }
    }

    fn create_named(folder: &Path) -> io::Result<Self> {
        let (file, name) = under_new_name(folder, |path| {
            let file = File::create_new(path)?;
            // Until it is locked, another process can take it for abandoned. Then try another name.
            if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) || !path.exists() {
                return Err(io::ErrorKind::AlreadyExists.into());
            }
            Ok(file)
        })?;
        Ok(Self { file, folder: folder.to_owned(), name: Some(name) })
    }

    /// Makes this the file `path`, which is in the same folder.
    pub fn persist(mut self, path: &Path) -> io::Result<()> {
        if self.name.is_none() {
            // A link cannot replace a file, so it is renamed too.
            self.file.try_lock().ok();
            self.name = Some(under_new_name(&self.folder, |to| unnamed::link(&self.file, to))?.1);
        }
        self.name.iter().try_for_each(|name| fs::rename(name, path))
    }
}

impl io::Write for Part {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        if let Some(name) = self.name.take() {
            let mut named = named();
            named.retain(|other| *other != *name);
            drop(name);
        }
    }
}

fn under_new_name<T>(
    folder: &Path,
    create: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<(T, TempPath)> {
    let mut named = named();
    let made: NamedTempFile<T> =
        tempfile::Builder::new().prefix(PREFIX).suffix(SUFFIX).make_in(folder, create)?;
    named.push(made.path().to_owned());
    Ok(made.into_parts())
}

/// Removes the parts that killed processes left in `folder`. Those that resist only waste space.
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

/// Has Ctrl-C, SIGTERM and SIGHUP remove the files that are being written before they end the
/// process. A signal that is ignored, as under `nohup`, stays so.
#[cfg(all(unix, feature = "cli"))]
pub fn remove_parts_on_signals() {
    use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

    let is_fatal = |&signal: &libc::c_int| {
        // SAFETY: zeros are a valid `sigaction`, and without a new action the call only reads.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
                && action.sa_sigaction == libc::SIG_DFL
        }
    };
    let fatal = [SIGINT, SIGTERM, SIGHUP].into_iter().filter(is_fatal);
    // If this fails, the next write to the same folder removes what is left.
    let Ok(mut signals) = signal_hook::iterator::Signals::new(fatal) else { return };
    std::thread::spawn(move || {
        for signal in &mut signals {
            // Held to the end, so that no other part is made.
            let named = named();
            named.iter().for_each(|path| drop(fs::remove_file(path)));
            signal_hook::low_level::emulate_default_handler(signal).ok();
        }
    });
}

/// Only Unix has the signals. Elsewhere, the next write to the same folder removes what is left.
#[cfg(all(not(unix), feature = "cli"))]
pub fn remove_parts_on_signals() {}

#[cfg(target_os = "linux")]
mod unnamed {
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};

    use super::*;

    pub fn create(folder: &Path) -> io::Result<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(folder, flags, Mode::from_raw_mode(0o666))?);
        // Without `/proc` it could never get a name.
        fs::metadata(path_of(&file)).map(|_| file)
    }

    pub fn link(file: &File, path: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, path_of(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }

    fn path_of(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }
}

#[cfg(not(target_os = "linux"))]
mod unnamed {
    use super::*;

    pub fn create(_: &Path) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entries(folder: &Path) -> usize {
        fs::read_dir(folder).unwrap().count()
    }

    #[test]
    fn a_write_removes_abandoned_parts_and_spares_those_in_use() {
        let folder = tempfile::tempdir().unwrap();
        let [abandoned, foreign, done] =
            [".vkgraph-abc123.part", "film.part", "done"].map(|name| folder.path().join(name));
        let in_use = Part::create_named(folder.path()).unwrap();
        fs::write(&abandoned, "a").unwrap();
        fs::write(&foreign, "b").unwrap();

        drop(Part::create(folder.path()).unwrap());
        in_use.persist(&done).unwrap();
        assert!(!abandoned.exists() && foreign.exists() && done.exists());
        assert_eq!(entries(folder.path()), 2);
    }

    #[test]
    #[cfg(all(unix, feature = "cli"))]
    fn a_signal_removes_named_parts_and_then_ends_the_process() {
        use std::os::unix::process::ExitStatusExt;
        use std::{env, process, thread};

        use signal_hook::consts::{SIGHUP, SIGTERM};

        const FOLDER: &str = "VKGRAPH_TEST_PART_FOLDER";
        if let Some(folder) = env::var_os(FOLDER) {
            remove_parts_on_signals();
            let _part = Part::create_named(folder.as_ref()).unwrap();
            for signal in [SIGHUP, SIGTERM] {
                signal_hook::low_level::raise(signal).unwrap();
            }
            return thread::sleep(Duration::from_secs(60));
        }
        let folder = tempfile::tempdir().unwrap();
        let mut this_test = process::Command::new("/bin/sh");
        this_test
            .args(["-c", "trap '' HUP && exec \"$0\" \"$@\""])
            .arg(env::current_exe().unwrap());
        this_test.args(["--exact", thread::current().name().unwrap()]).env(FOLDER, folder.path());
        assert_eq!(this_test.output().unwrap().status.signal(), Some(SIGTERM));
        assert_eq!(entries(folder.path()), 0);
    }
}
