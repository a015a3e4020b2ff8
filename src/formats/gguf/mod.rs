//! Reads and writes GGUF, the file format of ggml and llama.cpp: metadata, then named tensors.
//!
//! ```
//! use vkgraph::gguf::{Gguf, Metadata, Writer};
//! use vkgraph::{DType, TensorInfo};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("tiny.gguf");
//! let mut metadata = Metadata::new();
//! metadata.insert("tiny.block_count", 1_u32);
//! let tensors = [TensorInfo::new("ones", DType::Q8_0, [2, 32])];
//! let mut writer = Writer::create(&path, &metadata, &tensors)?;
//! writer.write(&DType::Q8_0.encode(&[1.0; 64])?)?;
//! writer.finish()?;
//!
//! let file = Gguf::open(&path)?;
//! assert_eq!(file.metadata().required::<usize>("tiny.block_count")?, 1);
//! assert_eq!(file.data("ones")?.len(), 68);
//! # Ok::<(), vkgraph::Error>(())
//! ```

mod bytes;
mod header;
mod metadata;
mod split;
mod strings;
#[cfg(test)]
mod tests;
mod value;
mod writer;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::dtype::TensorInfo;
use crate::error::{Error, Result};
use crate::formats::mapping::map;
use crate::formats::tensor_map::TensorMap;
use header::Header;
pub use metadata::{FromValue, Metadata};
pub use strings::Strings;
pub use value::{Array, Value};
pub use writer::Writer;

/// An open GGUF file, or all the parts of a split one. Clones share the mapping.
#[derive(Clone)]
pub struct Gguf {
    metadata: Arc<Metadata>,
    tensors: Arc<TensorMap>,
}

impl Gguf {
    /// Maps a file and checks its header. For a split file, name the first part.
    ///
    /// No other program may change the file while it is open. Replacing it by a rename is fine.
    ///
    /// # Errors
    /// [`Error::Io`] if a part cannot be read, and [`Error::Format`] if one is missing, damaged or
    /// not GGUF.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = map(path)?;
        let header = Header::read(path, &file)?;
        let mut tensors = TensorMap::new(path);
        tensors.add_file(path, file, header.tensors)?;
        split::add_later_parts(&header.metadata, &mut tensors)?;
        Ok(Self { metadata: Arc::new(header.metadata), tensors: Arc::new(tensors) })
    }

    /// The path that was opened.
    pub fn path(&self) -> &Path {
        self.tensors.path()
    }

    /// The paths of all its parts.
    pub fn parts(&self) -> impl Iterator<Item = &Path> {
        self.tensors.paths()
    }

    /// The keys and their values.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The model's architecture, such as `llama`.
    ///
    /// # Errors
    /// If the key is missing, or the file only goes with a model, as a LoRA adapter, a projector
    /// and an importance matrix do.
    pub fn architecture(&self) -> Result<&str> {
        let text = |key| self.metadata.optional::<&str>(key);
        let found = match (text("general.type")?, text("general.architecture")?) {
            (Some("adapter"), _) => "a LoRA adapter; merge it into its base model first",
            (Some("mmproj"), _) | (_, Some("clip")) => {
                "a multimodal projector; use the language model that came with it"
            }
            (_, Some("controlvector")) => "a control vector; use the model that it was made for",
            (Some("imatrix"), _) => "an importance matrix; use the model that it was made for",
            _ => return self.metadata.required("general.architecture"),
        };
        Err(Error::format(self.path(), format!("this is not a model but {found}")))
    }

    /// Every tensor, in the file's order. Shapes are outermost first, the reverse of the file's.
    pub fn tensors(&self) -> &[TensorInfo] {
        self.tensors.tensors()
    }

    /// A tensor's type and shape.
    ///
    /// # Errors
    /// If there is no such tensor.
    pub fn info(&self, name: &str) -> Result<&TensorInfo> {
        self.tensors.info(name)
    }

    /// A tensor's bytes. They are aligned only as much as the file chose, by default to 32.
    ///
    /// # Errors
    /// If there is no such tensor.
    pub fn data(&self, name: &str) -> Result<&[u8]> {
        self.tensors.data(name)
    }

    pub(crate) fn release(&self, bytes: &[u8]) {
        self.tensors.release(bytes);
    }
}

impl fmt::Debug for Gguf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gguf").field("path", &self.path()).finish_non_exhaustive()
    }
}
