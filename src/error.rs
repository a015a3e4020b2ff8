//! The one error type of the crate.

use std::io;
use std::path::{Path, PathBuf};

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Every message names the cause, and the remedy where there is one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An op was given operands or parameters that it does not accept.
    #[error("{op}: {message} (at {location})")]
    #[non_exhaustive]
    Graph {
        /// The method that was called.
        op: String,
        /// What was wrong, with the shapes involved.
        message: String,
        /// The caller's file, line and column.
        location: String,
    },
    /// An argument is wrong: an unknown name, a buffer of the wrong length, a prompt too long.
    #[error("{0}")]
    Invalid(String),
    /// The request is well formed, but this version or this device cannot carry it out.
    #[error("{0}")]
    Unsupported(String),
    /// A file is damaged, or is not what it was taken for.
    #[error("{}: {message}", path.display())]
    #[non_exhaustive]
    Format {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        message: String,
    },
    /// A file could not be read or written.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file.
        path: PathBuf,
        /// The operating system's reason.
        cause: io::Error,
    },
    /// A download failed.
    #[error("{0}")]
    Network(String),
    /// The device has too little memory. It stays usable.
    #[error("out of device memory: {0}")]
    OutOfMemory(String),
    /// The driver gave up on the device. Open a new one to go on.
    #[error("the device was lost: {0}")]
    DeviceLost(String),
    /// A run was stopped by its `Canceller`.
    #[error("the run was cancelled")]
    Cancelled,
    /// Vulkan is missing, or a call to it failed.
    #[error("Vulkan: {0}")]
    Vulkan(String),
    /// A kernel did not compile.
    #[error("kernel {kernel}: {message}")]
    #[non_exhaustive]
    Shader {
        /// The kernel's name.
        kernel: String,
        /// The compiler's report, with the line.
        message: String,
    },
    /// A self-check failed, which stopped a wrong result from being computed.
    #[error("bug in vkgraph: {0}")]
    Internal(String),
}

impl Error {
    /// For `map_err`: attaches the file's name to an I/O error.
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self + '_ {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }

    /// A message may quote the file, so a long one loses its middle.
    pub(crate) fn format(path: &Path, message: impl Into<String>) -> Self {
        const KEPT: usize = 1000;
        let mut message: String = message.into();
        if message.len() > 3 * KEPT {
            let [start, end] =
                [KEPT, message.len() - KEPT].map(|at| message.floor_char_boundary(at));
            message.replace_range(start..end, "...");
        }
        Self::Format { path: path.to_owned(), message }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_quotation_keeps_its_ends() {
        let message = format!("the key is {}, which is unknown", "é".repeat(100_000));
        let shown = Error::format(Path::new("a"), message).to_string();
        assert!(shown.len() < 2100 && shown.starts_with("a: the key is é"));
        assert!(shown.ends_with("é, which is unknown"));
    }
}
