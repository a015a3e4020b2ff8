//! Names of models and of their files. Each becomes part of a path, so each is checked here.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// A model on the hub, parsed from `owner/repo` or `owner/repo:QUANT`.
///
/// `QUANT` picks one of the repository's GGUF files by a word of its name, such as `Q4_K_M`, or by
/// the whole name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelName {
    pub(super) repo: String,
    pub(super) quant: Option<String>,
}

impl FromStr for ModelName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (repo, quant) = text.split_once(':').map_or((text, None), |(r, q)| (r, Some(q)));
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
                Ok(Self { repo: repo.to_owned(), quant: quant.map(str::to_owned) })
            }
            _ => Err(Error::Invalid(format!(
                "{text:?} is not a hub name of the form owner/repo or owner/repo:QUANT"
            ))),
        }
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
    fn paths_that_could_leave_a_folder_are_refused() {
        for path in ["a.gguf", "Q4/a b.gguf", ".gitattributes", "config.json"] {
            assert!(is_safe_path(path), "{path}");
        }
        for path in ["", "/a", "../a", "a/../b", ".. /a", "a\\b", "C:a", "NUL.gguf", "a\x1b[0m"] {
            assert!(!is_safe_path(path), "{path}");
        }
    }
}
