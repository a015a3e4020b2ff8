//! Reads JSON files.

use std::borrow::Cow;
use std::path::Path;

use serde::de::DeserializeOwned;

use super::{impostor, map};
use crate::error::{Error, Result};

/// Parses a JSON file of settings or names. Parsed, it can take some 50 times its size.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    read_json_within(path, 32 << 20)
}

/// Parses a JSON file of at most `limit` bytes.
pub(crate) fn read_json_within<T: DeserializeOwned>(path: &Path, limit: usize) -> Result<T> {
    let bytes = map(path)?;
    if bytes.len() > limit {
        let message = format!("{} bytes of JSON are over the limit of {limit}", bytes.len());
        return Err(Error::format(path, message));
    }
    serde_json::from_slice(&without_bom(&bytes)).map_err(|cause| match impostor(&bytes) {
        Some(found) => Error::format(path, format!("this is not JSON but {found}")),
        None => Error::format(path, json_complaint(&cause)),
    })
}

/// The text after a byte order mark, as UTF-8. Windows' editors and shells write such marks.
pub(crate) fn without_bom(bytes: &[u8]) -> Cow<'_, [u8]> {
    let (rest, unit): (_, fn([u8; 2]) -> u16) = match bytes {
        [0xef, 0xbb, 0xbf, rest @ ..] => return rest.into(),
        [0xff, 0xfe, rest @ ..] => (rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => (rest, u16::from_be_bytes),
        _ => return bytes.into(),
    };
    let units = rest.as_chunks().0.iter().copied().map(unit);
    let text: Result<String, _> = char::decode_utf16(units).collect();
    text.map_or(bytes.into(), |text| text.into_bytes().into())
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
