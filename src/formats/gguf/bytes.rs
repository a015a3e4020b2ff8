//! Numbers and strings as a header stores them.

use std::borrow::Cow;
use std::fmt::Display;
use std::path::Path;

use super::strings::Strings;
use crate::error::{Error, Result};
use crate::formats::mapping::cut_short;

// These bound the time and the memory that a header can cost.
const MAX_NAME_BYTES: usize = 1 << 10;
const MAX_ARRAY_LEN: usize = 1 << 24;
const MAX_HEADER_BYTES: usize = 1 << 28;

/// Something of a fixed size that is stored little-endian.
pub(super) trait Scalar: Copy {
    /// From exactly `size_of::<Self>()` bytes.
    fn from_bytes(bytes: &[u8]) -> Self;
    fn put(self, out: &mut Vec<u8>);
}

macro_rules! little_endian {
    ($($rust:ty),*) => {$(
        impl Scalar for $rust {
            fn from_bytes(bytes: &[u8]) -> Self {
                bytes.first_chunk().copied().map(Self::from_le_bytes).expect("enough bytes")
            }

            fn put(self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}

little_endian!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);

impl Scalar for bool {
    fn from_bytes(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }

    fn put(self, out: &mut Vec<u8>) {
        out.push(self.into());
    }
}

pub(super) fn put_string(text: &str, out: &mut Vec<u8>) {
    (text.len() as u64).put(out);
    out.extend(text.as_bytes());
}

/// A position in a header, and the name of the field there.
pub(super) struct Reader<'a> {
    path: &'a Path,
    bytes: &'a [u8],
    pub position: usize,
    pub field: String,
    warned: bool,
}

impl<'a> Reader<'a> {
    pub(super) fn new(path: &'a Path, bytes: &'a [u8], position: usize) -> Self {
        Self { path, bytes, position, field: String::new(), warned: false }
    }

    pub(super) fn error(&self, complaint: impl Display) -> Error {
        Error::format(self.path, format!("{}: {complaint}", self.field))
    }

    #[inline]
    fn take(&mut self, len: u64) -> Result<&'a [u8]> {
        let end = len.saturating_add(self.position as u64);
        if end > self.bytes.len() as u64 {
            return Err(cut_short(self.path, &self.field, end, self.bytes.len()));
        }
        if end > MAX_HEADER_BYTES as u64 {
            return Err(self.error(format!("the header passes {MAX_HEADER_BYTES} bytes")));
        }
        let start = std::mem::replace(&mut self.position, end as usize);
        Ok(&self.bytes[start..self.position])
    }

    pub(super) fn scalar<T: Scalar>(&mut self) -> Result<T> {
        self.take(size_of::<T>() as u64).map(T::from_bytes)
    }

    pub(super) fn count(&mut self, limit: usize) -> Result<usize> {
        match self.scalar::<u64>()? {
            count if count <= limit as u64 => Ok(count as usize),
            count => Err(self.error(format!("a length of {count} is over the limit of {limit}"))),
        }
    }

    /// Reads the name of a key or a tensor, which becomes the current field.
    pub(super) fn name(&mut self, kind: &str, number: usize, count: usize) -> Result<&'a str> {
        self.field = format!("the name of {kind} {number} of {count}");
        let len = self.count(MAX_NAME_BYTES)?;
        let name = str::from_utf8(self.take(len as u64)?).map_err(|_| self.error("not UTF-8"))?;
        self.field = format!("{kind} {name:?}");
        Ok(name)
    }

    fn sized_bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.scalar()?;
        self.take(len)
    }

    pub(super) fn text(&mut self) -> Result<String> {
        let bytes = self.sized_bytes()?;
        Ok(self.repair(bytes).into_owned())
    }

    pub(super) fn texts(&mut self) -> Result<Strings> {
        let count = self.count(MAX_ARRAY_LEN)?;
        let start = self.position;
        let (mut joined, mut ends) = (Vec::new(), Vec::new());
        for _ in 0..count {
            joined.extend_from_slice(self.sized_bytes()?);
            ends.push(joined.len());
        }
        // One check of all the text is much faster than one for each token.
        if let Some(texts) = Strings::from_utf8(joined, ends) {
            return Ok(texts);
        }
        self.position = start;
        (0..count).map(|_| self.text()).collect()
    }

    /// Some published vocabularies hold a few broken tokens, so bad UTF-8 is not an error.
    fn repair(&mut self, bytes: &'a [u8]) -> Cow<'a, str> {
        let text = String::from_utf8_lossy(bytes);
        if matches!(text, Cow::Owned(_)) && !std::mem::replace(&mut self.warned, true) {
            let (path, field) = (self.path.display(), &self.field);
            tracing::warn!("{path}: {field} holds bytes that are not UTF-8, read as U+FFFD");
        }
        text
    }

    pub(super) fn scalars<T: Scalar>(&mut self) -> Result<Vec<T>> {
        let count = self.count(MAX_ARRAY_LEN)?;
        let bytes = self.take((count * size_of::<T>()) as u64)?;
        Ok(bytes.chunks_exact(size_of::<T>()).map(T::from_bytes).collect())
    }
}
