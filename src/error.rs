//! The one error type of the crate.

use std::io;
use std::path::{Path, PathBuf};

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Every message names the cause, and the remedy where there is one.
///
/// ```
/// use vkgraph::{Error, Weights};
///
/// match Weights::default().info("lm_head.weight") {
///     Err(Error::NotFound { name, .. }) => assert_eq!(name, "lm_head.weight"),
///     other => panic!("{other:?}"),
/// }
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An op was given operands or parameters that it does not accept, or a run gave it an index
    /// past the end.
    #[error("{op}: {message} (at {location})")]
    #[non_exhaustive]
    Graph {
        /// The method that was called.
        op: String,
        /// What was wrong, with the shapes involved.
        message: String,
        /// The caller's file, line and column.
        location: String,
        /// The index past the end, if that was the cause. The program can then run on other inputs.
        bad_index: Option<i64>,
    },
    /// No weight, input, output or state tensor has this name.
    #[error("there is no {kind} named {name:?}{}", suggestion(nearest))]
    #[non_exhaustive]
    NotFound {
        /// `"weight"`, `"input"`, `"output"` or `"state tensor"`.
        kind: &'static str,
        /// The name that was asked for.
        name: String,
        /// Up to three names that exist, the most similar first.
        nearest: Vec<String>,
    },
    /// A tensor has another type, shape or length than the caller gave or the graph declares.
    #[error("{message}")]
    #[non_exhaustive]
    Mismatch {
        /// The tensor's name.
        name: String,
        /// What it has, and what was expected.
        message: String,
    },
    /// A parameter was never initialized, an input never set, or an output not yet computed.
    #[error("{message}")]
    #[non_exhaustive]
    NoValues {
        /// The tensor's name.
        name: String,
        /// Which of the three it is, and the remedy.
        message: String,
    },
    /// A run that wrote this `State` failed or was cancelled. It holds that failure's message.
    #[error("the state is invalid until it is reset, after this: {0}")]
    InvalidState(String),
    /// A sequence would be longer than a language model's context. Nothing was added to it.
    #[error(
        "{tokens} tokens are more than the context of {context}; shorten the prompt or ask for a \
         larger context"
    )]
    #[non_exhaustive]
    ContextFull {
        /// The length that the sequence would have had.
        tokens: usize,
        /// The most tokens that it can have.
        context: usize,
    },
    /// An engine already has as many requests as it may. Try again later.
    #[error("the queue of requests is full; try again later")]
    QueueFull,
    /// A token id is outside the vocabulary.
    #[error("token id {id} is out of range: the vocabulary has {vocabulary} tokens")]
    #[non_exhaustive]
    UnknownToken {
        /// The id.
        id: u32,
        /// The number of tokens.
        vocabulary: usize,
    },
    /// A result is infinite or NaN, or a value is too large for the type that must hold it.
    #[error("{0}")]
    NotFinite(String),
    /// A chat template refused the conversation, or failed on it.
    #[error("the chat template failed: {0}")]
    Template(String),
    /// An argument is wrong in a way that no other variant covers.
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
    /// A run was stopped by its `Canceller`, or a request by the end of its engine.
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

    pub(crate) fn not_found<'a>(
        kind: &'static str,
        name: &str,
        known: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        Self::NotFound { kind, name: name.to_owned(), nearest: nearest_names(name, known) }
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

/// The three of `known` that are most like `name`.
pub(crate) fn nearest_names<'a>(
    name: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> Vec<String> {
    /// Edit distance takes quadratic time, and files can hold long names.
    const MAX_COMPARED_BYTES: usize = 128;
    fn tail(name: &str) -> &str {
        &name[name.ceil_char_boundary(name.len().saturating_sub(MAX_COMPARED_BYTES))..]
    }
    // The commonest mistake is a prefix such as `model.` that only one of the two names has.
    let extends = |a: &str, b: &str| a.strip_suffix(b).is_some_and(|prefix| prefix.ends_with('.'));
    let mut known: Vec<&str> = known.into_iter().collect();
    // Programs probe for optional tensors, so a cheap measure picks the few that are compared.
    known.sort_by_cached_key(|other| {
        let start = name.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
        let end = name.bytes().rev().zip(other.bytes().rev()).take_while(|(a, b)| a == b).count();
        std::cmp::Reverse(start + end)
    });
    known.truncate(8);
    known.sort_by_cached_key(|other| {
        let differs_by_prefix = extends(other, name) || extends(name, other);
        (!differs_by_prefix, strsim::levenshtein(tail(name), tail(other)))
    });
    known.into_iter().take(3).map(str::to_owned).collect()
}

/// The end of a message about a name that does not exist.
pub(crate) fn suggestion(nearest: &[String]) -> String {
    let quoted: Vec<_> = nearest.iter().map(|name| format!("{name:?}")).collect();
    match nearest {
        [] => " (there are none)".to_owned(),
        _ => format!(" (nearest: {})", quoted.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_names_come_first() {
        let known = ["head.bias", "h.0.q.weight", "h.1.k.weight", "transformer.h.1.q.weight"];
        assert_eq!(nearest_names("h.1.q.weight", known), [known[3], known[1], known[2]]);
        assert_eq!(nearest_names("head.bais", known)[0], "head.bias");
        assert_eq!(nearest_names(&"é".repeat(1000), ["a"]), ["a"]);
    }

    #[test]
    fn a_long_quotation_keeps_its_ends() {
        let message = format!("the key is {}, which is unknown", "é".repeat(100_000));
        let shown = Error::format(Path::new("a"), message).to_string();
        assert!(shown.len() < 2100 && shown.starts_with("a: the key is é"));
        assert!(shown.ends_with("é, which is unknown"));
    }
}
