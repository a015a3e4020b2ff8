//! Names of models and of their files. Each becomes part of a path, so each is checked here.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// A model on the hub, parsed from `owner/repo` or `owner/repo:QUANT`.
///
/// `QUANT` picks one of the repository's GGUF files by a word of its name, such as `Q4_K_M`, or by
/// the whole name. The address of the repository or of such a file on the hub is understood too,
/// with or without its scheme: `hf.co/owner/repo:QUANT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelName {
    pub(super) repo: String,
    pub(super) quant: Option<String>,
}

impl ModelName {
    /// The hub name that a command's argument means, or `None` if it is a local path. A path that
    /// exists comes first, and a mistyped file name is not sent to the hub.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a URL that is not that of a model on the hub.
    pub fn unless_local(argument: &Path) -> Result<Option<Self>> {
        match argument.to_str().filter(|_| !argument.exists()) {
            Some(text) if text.contains("://") || path_on_hub(text).is_some() => {
                text.parse().map(Some)
            }
            Some(text) if text.contains(':') || !is_model_file(text) => Ok(text.parse().ok()),
            _ => Ok(None),
        }
    }

    /// `path` is what follows the host in the address `text`.
    fn of_address(text: &str, path: &str) -> Result<Self> {
        let refusal = |reason: &str| Err(Error::Invalid(format!("{text:?} {reason}")));
        let path = path.split('#').next().unwrap_or(path);
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        let decode = |text| percent_decode_str(text).decode_utf8_lossy();
        let path = decode(path.trim_end_matches('/'));
        let parts: Vec<&str> = path.splitn(5, '/').collect();
        let shown = query.split('&').find_map(|it| it.strip_prefix("show_file_info=")).map(decode);
        let file = match parts[..] {
            ["datasets" | "spaces" | "collections", ..] => return refusal("is not a model"),
            [_, _, "tree" | "blob" | "resolve", revision, ..] if revision != "main" => {
                return refusal("names a revision, but only the branch main can be fetched");
            }
            [_, _, "tree", _, folder] => Some(folder),
            [_, _, "blob" | "resolve", _, file] if is_model_file(file) => Some(file),
            [_, _, "blob" | "resolve", _, _] => {
                return refusal(
                    "is not a GGUF or an ONNX file; for a checkpoint, name its repository",
                );
            }
            [_, _] | [_, _, "tree", _] => shown.as_deref().filter(|file| file.ends_with(".gguf")),
            _ => return Self::of_name(text, &path),
        };
        let choice = file.map(|file| format!(":{file}")).unwrap_or_default();
        Self::of_name(text, &format!("{}/{}{choice}", parts[0], parts[1]))
    }

    fn of_name(text: &str, name: &str) -> Result<Self> {
        let (repo, quant) = name.split_once(':').map_or((name, None), |(r, q)| (r, Some(q)));
        // The hub's own rules. `--` separates the parts in the cache's folder names.
        let is_part = |part: &str| {
            (1..=96).contains(&part.len())
                && part.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
                && part.trim_matches(['-', '.']) == part
                && !part.contains("--")
                && !part.contains("..")
        };
        match repo.split_once('/') {
            Some((owner, name)) if is_part(owner) && is_part(name) && quant != Some("") => {
                // Ollama writes the default so.
                let quant = quant.filter(|&quant| quant != "latest").map(str::to_owned);
                Ok(Self { repo: repo.to_owned(), quant })
            }
            _ => Err(Error::Invalid(format!(
                "{text:?} is not a hub name of the form owner/repo or owner/repo:QUANT"
            ))),
        }
    }
}

impl FromStr for ModelName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match path_on_hub(text) {
            Some(path) => Self::of_address(text, path),
            None => Self::of_name(text, text),
        }
    }
}

fn is_model_file(path: &str) -> bool {
    path.ends_with(".gguf") || path.ends_with(".onnx")
}

/// What follows the host, if `text` is an address on the hub.
fn path_on_hub(text: &str) -> Option<&str> {
    let (scheme, rest) = text.split_once("://").unwrap_or(("https", text));
    let (host, path) = rest.split_once('/')?;
    let host = host.to_ascii_lowercase();
    match (&*scheme.to_ascii_lowercase(), host.trim_start_matches("www.")) {
        ("http" | "https", "hf.co" | "huggingface.co") => Some(path),
        ("hf", _) => Some(rest),
        _ => None,
    }
}

impl fmt::Display for ModelName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.repo)?;
        self.quant.iter().try_for_each(|quant| write!(f, ":{quant}"))
    }
}

/// A file of a repository. Listings hold only those whose path passes [`is_safe_path`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct RepoFile {
    /// From the repository's root, with `/` between folders.
    pub path: String,
    pub size: u64,
    /// The hash of the content, which names its blob.
    pub hash: String,
}

impl RepoFile {
    pub fn path_in(&self, snapshot: &Path) -> PathBuf {
        self.path.split('/').fold(snapshot.to_owned(), |path, part| path.join(part))
    }
}

/// Whether `text` is a SHA-1 or SHA-256 in hexadecimal, as commits and blobs are named.
pub(super) fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|b| b.is_ascii_hexdigit())
}

/// Whether `path` names a file below the folder that it is joined to, on every operating system,
/// and can be shown in a terminal.
pub(super) fn is_safe_path(path: &str) -> bool {
    path.split('/').all(|part| {
        // Windows drops trailing dots and spaces, so this also refuses `..` in all its spellings.
        !part.is_empty()
            && !part.ends_with(['.', ' '])
            && !part.contains(|c: char| c.is_control() || c == '\\' || c == ':')
            && !is_windows_device(part)
    })
}

fn is_windows_device(file_name: &str) -> bool {
    let stem = file_name.split('.').next().unwrap_or_default().trim_end().to_ascii_lowercase();
    matches!(
        stem.as_bytes(),
        b"con"
            | b"prn"
            | b"aux"
            | b"nul"
            | [b'c', b'o', b'm', b'0'..=b'9']
            | [b'l', b'p', b't', b'0'..=b'9']
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hub_names_are_told_from_paths() {
        for name in ["a/b", "Qwen/Qwen2.5-0.5B_x", "a/b:Q4_K_M", "a/b:sub/file.gguf"] {
            assert_eq!(name.parse::<ModelName>().unwrap().to_string(), name);
        }
        for text in ["a", "a/", "/a", "./a", "../a", "a/b/c", "a/b:", "a--b/c", "C:/a", "a/b?x"] {
            assert!(text.parse::<ModelName>().is_err(), "{text}");
        }
    }

    #[test]
    fn addresses_on_the_hub_are_names() {
        let meant = |text: &str| ModelName::unless_local(text.as_ref());
        for (address, name) in [
            ("hf.co/a/b", "a/b"),
            ("hf.co/a/b:Q4_0", "a/b:Q4_0"),
            ("hf.co/a/b:latest", "a/b"),
            ("hf.co/a/b.gguf", "a/b.gguf"),
            ("hf://a/b", "a/b"),
            ("huggingface.co/a/b:sub/m.gguf", "a/b:sub/m.gguf"),
            ("HTTPS://www.HuggingFace.co/a/b/?library=x#usage", "a/b"),
            ("https://hf.co/a/b/tree/main", "a/b"),
            ("https://hf.co/a/b/tree/main/Q8_0", "a/b:Q8_0"),
            ("https://hf.co/a/b?show_file_info=sub%2Fm.gguf", "a/b:sub/m.gguf"),
            ("hf.co/a/b/blob/main/m.gguf", "a/b:m.gguf"),
            ("https://hf.co/a/b/resolve/main/sub/m%20x.gguf?download=true", "a/b:sub/m x.gguf"),
        ] {
            assert_eq!(meant(address).unwrap().unwrap().to_string(), name);
        }
        for (address, cause) in [
            ("hf.co/a", "owner/repo"),
            ("https://other.example/a/b", "owner/repo"),
            ("hf.co/a/%2E%2E", "owner/repo"),
            ("hf.co/datasets/a/b", "not a model"),
            ("hf.co/a/b/tree/v2", "only the branch main"),
            ("hf.co/a/b/blob/main/config.json", "not a GGUF or an ONNX file"),
        ] {
            assert!(meant(address).unwrap_err().to_string().contains(cause), "{address}");
        }
        for path in ["src/llm", "models/missing.gguf", "a/b/c"] {
            assert_eq!(meant(path).unwrap(), None);
        }
    }

    #[test]
    fn paths_that_could_leave_a_folder_are_refused() {
        for path in ["a.gguf", "Q4/a b.gguf", ".gitattributes", "config.json"] {
            assert!(is_safe_path(path), "{path}");
        }
        for path in ["", "/a", "../a", "a/../b", ".. /a", "a\\b", "C:a", "NUL.gguf", "a\x1b[0m"] {
            assert!(!is_safe_path(path), "{path}");
        }
    }
}
