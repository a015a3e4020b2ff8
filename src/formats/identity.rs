//! Telling whether two paths are one file, and whether a file has changed.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

/// Whether both paths lead to one regular file, through whatever links.
pub(super) fn is_same_file(a: &Path, b: &Path) -> bool {
    // The comparison opens them, and opening a pipe waits for a writer.
    a.is_file() && b.is_file() && same_file::is_same_file(a, b).unwrap_or(false)
}

/// Refuses to let `output` replace one of `inputs`, which are files and checkpoints' folders.
///
/// # Errors
/// [`Error::Invalid`] if it is one of them, by any path or link.
pub fn check_output(
    output: &Path,
    inputs: impl IntoIterator<Item = impl AsRef<Path>>,
) -> Result<()> {
    for input in inputs {
        let input = input.as_ref();
        let files = if input.is_dir() { checkpoint_files(input) } else { vec![input.to_owned()] };
        if let Some(file) = files.iter().find(|file| is_same_file(output, file)) {
            return Err(Error::Invalid(format!(
                "writing {} would replace the input {}; name another file",
                output.display(),
                file.display()
            )));
        }
    }
    Ok(())
}

/// The files in a checkpoint's folder and one level down, where modules and templates are. What
/// vkgraph makes of a checkpoint is often kept beside it, and is left out.
pub(crate) fn checkpoint_files(folder: &Path) -> Vec<PathBuf> {
    let entries = |folder: &Path| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        // Hidden ones belong to other programs, such as Git.
        entries.filter(|it| !it.file_name().to_string_lossy().starts_with('.')).map(|it| it.path())
    };
    let is_result = |path: &Path| {
        let mut head = Vec::new();
        fs::File::open(path).and_then(|file| file.take(16).read_to_end(&mut head)).ok();
        let signatures: [&[u8]; 3] = [b"GGUF", b"\x93NUMPY", b"{\"traceEvents\""];
        path.extension().is_some_and(|ending| ending == "gguf" || ending == "npy")
            || signatures.iter().any(|signature| head.starts_with(signature))
    };
    let paths = entries(folder).flat_map(|path| entries(&path).chain([path]));
    let mut files: Vec<_> = paths.filter(|path| path.is_file() && !is_result(path)).collect();
    files.sort();
    files
}

/// A file's size and times, which change when its contents do.
pub(crate) fn stamp(path: &Path) -> Option<String> {
    let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    let nanoseconds = |time: std::io::Result<std::time::SystemTime>| {
        time.ok()
            .and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok())
            .unwrap_or_default()
            .as_nanos()
    };
    // Unlike the time of modification, this one cannot be carried over by a copy.
    #[cfg(unix)]
    let changed = {
        use std::os::unix::fs::MetadataExt;
        format!("{}.{:09}", file.ctime(), file.ctime_nsec())
    };
    #[cfg(not(unix))]
    let changed = nanoseconds(file.created());
    Some(format!("{} {} {changed}", file.len(), nanoseconds(file.modified())))
}
