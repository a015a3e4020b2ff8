//! Maps files, and says what is wrong with those that are not what they should be.

use std::fs::{self, File};
use std::path::Path;

use memmap2::Mmap;

use crate::error::{Error, Result};

/// Maps a whole file for reading.
pub(crate) fn map(path: &Path) -> Result<Mmap> {
    // Asked before opening, because opening a pipe waits for a writer.
    let kind = fs::metadata(path).map_err(Error::io(path))?;
    if !kind.is_file() {
        let found = if kind.is_dir() { "a folder" } else { "a pipe or a device" };
        return Err(Error::format(path, format!("this is {found}, where a file is needed")));
    }
    let file = File::open(path).map_err(Error::io(path))?;
    // SAFETY: the mapping is read-only, and this crate replaces files by renaming, never in
    // place. That no other program changes a file in use is a documented condition of opening it.
    unsafe { Mmap::map(&file) }.map_err(Error::io(path))
}

/// Says what a file is, if it is one of the things that people mistake for a model.
pub(crate) fn mistaken_format(bytes: &[u8]) -> Option<&'static str> {
    let head = &bytes[..bytes.len().min(256)];
    let text = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(head).trim_ascii_start();
    let text = text.to_ascii_lowercase();
    let starts = |prefixes: &[&[u8]]| prefixes.iter().any(|prefix| text.starts_with(prefix));
    if head.is_empty() {
        Some("an empty file; download it again")
    } else if starts(&[b"version https://git-lfs"]) {
        Some("a Git LFS pointer; run `git lfs pull` to fetch the file that it stands for")
    } else if starts(&[b"<!doctype", b"<html", b"<head", b"<?xml"]) {
        Some("an HTML or XML page, probably an error from the server; download the file itself")
    } else if head.starts_with(b"PK\x03\x04") {
        Some("a ZIP archive or a PyTorch checkpoint; use GGUF or safetensors weights")
    } else if starts(&[b"lmgg", b"fmgg", b"tjgg"]) {
        Some("a GGML file, the format that GGUF replaced; convert the model again")
    } else {
        None
    }
}

/// The error for a file that ends before `what` does.
pub(crate) fn cut_short(path: &Path, what: &str, needed: u64, len: usize) -> Error {
    let message = format!(
        "the file ends at byte {len}, but {what} goes on to byte {needed}; it is damaged or was \
         cut short, so download it again"
    );
    Error::format(path, message)
}
