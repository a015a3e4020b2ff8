//! Reads a saved graph from a file.

use std::path::Path;

use super::mapping::{map, mistaken_format};
use super::saved::MAX_BYTES;
use super::text::decode_text;
use crate::error::{Error, Result};
use crate::graph::Graph;

impl Graph {
    /// Reads a file that holds the text of [`to_json`](Self::to_json).
    ///
    /// # Errors
    /// [`Error::Io`] if it cannot be read, and [`Error::Format`] if it is no valid graph.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = map(path)?;
        let found = mistaken_format(&file).or(file.starts_with(b"GGUF").then_some("GGUF"));
        let complaint = match found {
            Some(found) => format!("this is not a saved graph but {found}"),
            None if file.len() > MAX_BYTES => {
                format!("{} bytes are over a saved graph's {MAX_BYTES}", file.len())
            }
            None => match Self::from_json(&decode_text(path, &file)?) {
                Ok(graph) => return Ok(graph),
                Err(error) => error.to_string(),
            },
        };
        Err(Error::format(path, complaint))
    }
}
