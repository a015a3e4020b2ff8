//! An image in a message: the bytes of its file, which only a projector decodes.

use std::path::Path;
use std::sync::Arc;
use std::{fmt, fs};

use base64::Engine as _;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};

use crate::{Error, Result};

/// A PNG, JPEG, WebP or GIF file. Clones share the bytes, and images with the same bytes are equal.
#[derive(Clone)]
pub struct Image {
    name: Arc<str>,
    bytes: Arc<[u8]>,
}

impl Image {
    /// An image from the bytes of its file. Errors call it `name`.
    pub fn new(name: &str, bytes: impl Into<Arc<[u8]>>) -> Self {
        Self { name: name.into(), bytes: bytes.into() }
    }

    /// Reads a file.
    ///
    /// # Errors
    /// [`Error::Io`] if it cannot be read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self::new(&path.to_string_lossy(), fs::read(path).map_err(Error::io(path))?))
    }

    /// Takes the bytes from base64, in which white space and padding do not count.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the text is not base64.
    pub fn from_base64(name: &str, text: &str) -> Result<Self> {
        let digits = text.trim_end_matches(|c: char| c == '=' || c.is_ascii_whitespace());
        let digits = Vec::from_iter(digits.bytes().filter(|byte| !byte.is_ascii_whitespace()));
        match BASE64_STANDARD_NO_PAD.decode(digits) {
            Ok(bytes) => Ok(Self::new(name, bytes)),
            Err(cause) => Err(Error::Invalid(format!("{name} is not valid base64: {cause}"))),
        }
    }

    /// Takes the bytes from a URL such as `data:image/png;base64,iVBOR`. They tell their format
    /// themselves, so the media type is not looked at.
    ///
    /// # Errors
    /// [`Error::Invalid`] for any other URL: nothing is fetched, and no path is read.
    pub fn from_data_url(name: &str, url: &str) -> Result<Self> {
        match url.strip_prefix("data:").and_then(|rest| rest.split_once(',')) {
            Some((head, text)) if head.ends_with(";base64") => Self::from_base64(name, text),
            _ => Err(Error::Invalid(format!(
                "{name} is not of the form data:image/png;base64,DATA; no image is fetched from an \
                 address or read from a path"
            ))),
        }
    }

    /// The bytes of its file.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    #[cfg(feature = "vision")]
    pub(in crate::llm) fn error(&self, complaint: impl fmt::Display) -> Error {
        Error::Invalid(format!("{} {complaint}", self.name))
    }

    pub(super) fn to_data_url(&self) -> String {
        let kind = match self.bytes() {
            [0xff, 0xd8, ..] => "jpeg",
            [b'G', b'I', b'F', ..] => "gif",
            [b'R', b'I', b'F', b'F', ..] => "webp",
            _ => "png",
        };
        format!("data:image/{kind};base64,{}", BASE64_STANDARD.encode(self.bytes()))
    }
}

impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl Eq for Image {}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Image({:?}, {} bytes)", self.name, self.bytes.len())
    }
}
