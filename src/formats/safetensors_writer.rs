//! Writes safetensors.

use std::path::Path;

use serde_json::{Map, json};

use super::atomic::AtomicFile;
use crate::dtype::TensorInfo;
use crate::error::{Error, Result};

/// Writes a safetensors file as an [`AtomicFile`]. `data` gives one tensor at a time, by its name.
///
/// # Errors
/// [`Error::Invalid`] for a quantized tensor, a repeated name or data of the wrong length; and
/// those of `data` and of [`AtomicFile`].
pub fn write_safetensors(
    path: impl AsRef<Path>,
    metadata: &[(&str, &str)],
    tensors: &[TensorInfo],
    mut data: impl FnMut(&str) -> Result<Vec<u8>>,
) -> Result<()> {
    // Wider elements first, which leaves every tensor aligned.
    let mut tensors: Vec<&TensorInfo> = tensors.iter().collect();
    tensors.sort_by_key(|info| std::cmp::Reverse(info.dtype.block_bytes()));

    let metadata = metadata.iter().map(|&(key, value)| (key.to_owned(), json!(value)));
    let mut header = Map::from_iter([("__metadata__".to_owned(), metadata.collect())]);
    let mut end = 0;
    for info in &tensors {
        let offsets = [end, end + info.bytes()];
        let dtype = info.dtype.to_string().to_uppercase();
        let entry = json!({ "dtype": dtype, "shape": info.shape, "data_offsets": offsets });
        if info.dtype.is_quantized() || header.insert(info.name.clone(), entry).is_some() {
            return Err(Error::Invalid(format!("a safetensors file cannot hold {info}")));
        }
        end = offsets[1];
    }
    let mut header = json!(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut file = AtomicFile::create(path)?;
    file.write(&(header.len() as u64).to_le_bytes())?;
    file.write(&header)?;
    for info in tensors {
        let bytes = data(&info.name)?;
        if bytes.len() != info.bytes() {
            let (size, given) = (info.bytes(), bytes.len());
            return Err(Error::Invalid(format!("tensor {info} has {size} bytes, but got {given}")));
        }
        file.write(&bytes)?;
    }
    file.commit()
}
