//! Writes GGUF version 3.

use std::collections::HashSet;
use std::path::Path;

use super::bytes::{Scalar, put_string};
use super::header::{self, Header, MAGIC};
use super::metadata::Metadata;
use crate::dtype::{TensorInfo, check_storable};
use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;

/// Writes a GGUF file as a stream, so that no tensor has to be in memory whole.
///
/// The file gets its name in [`Self::finish`]. Until then an older file of that name stays as it
/// was, and dropping the writer removes what it wrote.
#[derive(Debug)]
pub struct Writer {
    /// `None` after a failed write, which may have left a gap.
    file: Option<AtomicFile>,
    alignment: usize,
    /// The tensors that are not complete, the next one last.
    pending: Vec<TensorInfo>,
    /// How many bytes of the next tensor have been written.
    written: usize,
}

impl Writer {
    /// Writes the header. The key `general.alignment` is honoured.
    ///
    /// # Errors
    /// If the file cannot be written, or a key or a tensor is one that a reader would refuse.
    pub fn create(
        path: impl AsRef<Path>,
        metadata: &Metadata,
        tensors: &[TensorInfo],
    ) -> Result<Self> {
        let path = path.as_ref();
        let alignment = header::alignment(metadata)?;
        let header = header_bytes(metadata, tensors, alignment)?;
        // What passes the reader's limits is refused now, not when someone opens the file.
        Header::read(path, &header)?;
        let mut file = AtomicFile::create(path)?;
        file.write(&header)?;
        file.write(&padding(header.len(), alignment))?;
        let pending = tensors.iter().rev().cloned().collect();
        Ok(Self { file: Some(file), alignment, pending, written: 0 })
    }

    /// Appends the next tensor's data, or the next piece of it. One call cannot span two tensors.
    ///
    /// # Errors
    /// If the tensor has fewer bytes left, or the write fails.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let Some(tensor) = self.pending.last() else {
            return Err(Error::Invalid("data was written after the last tensor".to_owned()));
        };
        let (size, written) = (tensor.bytes(), self.written + bytes.len());
        if written > size {
            return Err(wrong_size(tensor, written));
        }
        let mut file = self.file.take().ok_or_else(failed_before)?;
        file.write(bytes)?;
        self.written = written;
        if written == size {
            file.write(&padding(size, self.alignment))?;
            self.pending.pop();
            self.written = 0;
        }
        self.file = Some(file);
        Ok(())
    }

    /// Checks that every tensor was written, and puts the file in place.
    ///
    /// # Errors
    /// If data is missing, or a write has failed.
    pub fn finish(self) -> Result<()> {
        let file = self.file.ok_or_else(failed_before)?;
        match self.pending.last() {
            Some(tensor) => Err(wrong_size(tensor, self.written)),
            None => file.commit(),
        }
    }
}

fn wrong_size(tensor: &TensorInfo, given: usize) -> Error {
    Error::Invalid(format!("tensor {tensor} has {} bytes, but got {given}", tensor.bytes()))
}

fn failed_before() -> Error {
    Error::Invalid("the GGUF file was given up after a failed write".to_owned())
}

fn padding(len: usize, alignment: usize) -> Vec<u8> {
    vec![0; len.next_multiple_of(alignment) - len]
}

fn header_bytes(metadata: &Metadata, tensors: &[TensorInfo], alignment: usize) -> Result<Vec<u8>> {
    let mut header = MAGIC.to_vec();
    let out = &mut header;
    3_u32.put(out);
    (tensors.len() as u64).put(out);
    (metadata.iter().len() as u64).put(out);
    for (key, value) in metadata.iter() {
        put_string(key, out);
        value.put(out);
    }

    let mut names = HashSet::new();
    let mut offset = 0_u64;
    for tensor @ TensorInfo { name, dtype, shape } in tensors {
        check_storable(*dtype, shape)
            .map_err(|reason| Error::Invalid(format!("tensor {name:?}: {reason}")))?;
        if !names.insert(name) {
            return Err(Error::Invalid(format!("two tensors are named {name:?}")));
        }
        put_string(name, out);
        (shape.len() as u32).put(out);
        shape.iter().rev().for_each(|&extent| (extent as u64).put(out));
        let no_id = || Error::Invalid(format!("GGUF has no type for {tensor}"));
        dtype.gguf_id().ok_or_else(no_id)?.put(out);
        offset.put(out);
        offset = offset.saturating_add(tensor.bytes().next_multiple_of(alignment) as u64);
    }
    Ok(header)
}
