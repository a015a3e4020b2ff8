//! Reads text and JSON.

use std::borrow::Cow;
use std::fs;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};
use serde::de::DeserializeOwned;

use super::mapping::{map, mistaken_format};
use crate::error::{Error, Result};

/// The text in `bytes`: UTF-8, or UTF-16 if a byte order mark says so. The mark is dropped.
///
/// # Errors
/// [`Error::Format`] if the bytes are not valid in that encoding. It names `source`.
pub fn decode_text(source: impl AsRef<Path>, bytes: &[u8]) -> Result<Cow<'_, str>> {
    let complaint = match UTF_8.decode(bytes) {
        (text, _, false) => return Ok(text),
        (_, encoding, true) if encoding != UTF_8 => format!("this is damaged {}", encoding.name()),
        _ => format!(
            "byte {} is not UTF-8; save the text in that encoding",
            Encoding::utf8_valid_up_to(bytes)
        ),
    };
    Err(Error::format(source.as_ref(), complaint))
}

/// Reads a file or a pipe, as [`decode_text`] does.
///
/// # Errors
/// [`Error::Io`] if it cannot be read, and [`Error::Format`] if it is not text.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    Ok(decode_text(path, &fs::read(path).map_err(Error::io(path))?)?.into_owned())
}

/// Parses a JSON file of settings or names, which may have 32 MiB and a byte order mark.
///
/// # Errors
/// [`Error::Io`] if it cannot be read, and [`Error::Format`] if it is too large or holds no `T`.
pub fn read_json<T: DeserializeOwned>(path: impl AsRef<Path>) -> Result<T> {
    // Parsed, a file can take some 50 times its size.
    read_json_within(path.as_ref(), 32 << 20)
}

/// Parses a JSON file of at most `limit` bytes.
pub(crate) fn read_json_within<T: DeserializeOwned>(path: &Path, limit: usize) -> Result<T> {
    let bytes = map(path)?;
    if bytes.len() > limit {
        let message = format!("{} bytes of JSON are over the limit of {limit}", bytes.len());
        return Err(Error::format(path, message));
    }
    if let Some(found) = mistaken_format(&bytes) {
        return Err(Error::format(path, format!("this is not JSON but {found}")));
    }
    serde_json::from_str(&decode_text(path, &bytes)?)
        .map_err(|cause| Error::format(path, json_complaint(&cause)))
}

/// The parser quotes the file, at any length and with its control characters.
pub(super) fn json_complaint(cause: &serde_json::Error) -> String {
    format!("{:.500}", cause.to_string()).replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_gives_the_encoding() {
        let text = "\u{feff}[\"é😀\"]";
        let utf16 = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file.json");
        for bytes in [Vec::from(text), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            std::fs::write(&path, bytes).unwrap();
            assert_eq!(read_json::<[String; 1]>(&path).unwrap(), ["é😀"]);
        }
    }
}
