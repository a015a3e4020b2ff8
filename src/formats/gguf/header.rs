//! Parses a file's header. Every number in it is checked before it is used.

use std::path::Path;

use super::bytes::Reader;
use super::metadata::Metadata;
use super::value::Value;
use crate::dtype::{DType, Shape, TensorInfo};
use crate::error::{Error, Result};
use crate::formats::mapping::mistaken_format;

pub(super) const MAGIC: &[u8] = b"GGUF";

// Each is 15 times or more what large models need.
pub(super) const MAX_TENSORS: usize = 1 << 18;
const MAX_KEYS: usize = 1 << 16;
const MAX_ALIGNMENT: usize = 1 << 24;

/// All of a file but its tensors' data.
pub(super) struct Header {
    pub(super) metadata: Metadata,
    /// Each with the offset of its data from the start of the file.
    pub(super) tensors: Vec<(TensorInfo, u64)>,
}

impl Header {
    pub(super) fn read(path: &Path, bytes: &[u8]) -> Result<Self> {
        check_magic(path, bytes)?;
        let mut reader = Reader::new(path, bytes, MAGIC.len());
        reader.field = "the version".to_owned();
        check_version(path, reader.scalar()?)?;
        reader.field = "the tensor count".to_owned();
        let tensor_count = reader.count(MAX_TENSORS)?;
        reader.field = "the key count".to_owned();
        let key_count = reader.count(MAX_KEYS)?;

        let mut metadata = Metadata::of_file(path);
        for number in 1..=key_count {
            let key = reader.name("key", number, key_count)?;
            if metadata.insert(key, Value::read(&mut reader)?).is_some() {
                return Err(reader.error("it appears twice"));
            }
        }

        let alignment = alignment(&metadata)?;
        let mut tensors = Vec::new();
        for number in 1..=tensor_count {
            let name = reader.name("tensor", number, tensor_count)?;
            tensors.push(read_tensor(&mut reader, name, alignment)?);
        }
        let data_start = reader.position.next_multiple_of(alignment) as u64;
        for (_, offset) in &mut tensors {
            *offset = offset.saturating_add(data_start);
        }
        Ok(Self { metadata, tensors })
    }
}

/// What every tensor's offset is a multiple of. The specification asks for a multiple of 8, and
/// ggml for a power of two.
pub(super) fn alignment(metadata: &Metadata) -> Result<usize> {
    const KEY: &str = "general.alignment";
    let alignment: usize = metadata.optional(KEY)?.unwrap_or(32);
    let regular = alignment.is_power_of_two() || alignment.is_multiple_of(8);
    if !regular || !(1..=MAX_ALIGNMENT).contains(&alignment) {
        let valid = format!("a power of two or a multiple of 8, from 1 to {MAX_ALIGNMENT}");
        return Err(metadata.error(KEY, format!("is {alignment}, but must be {valid}")));
    }
    Ok(alignment)
}

fn check_magic(path: &Path, bytes: &[u8]) -> Result<()> {
    if bytes.starts_with(MAGIC) {
        return Ok(());
    }
    let is_safetensors = bytes.get(4..9) == Some(b"\0\0\0\0{");
    let safetensors = "safetensors; name the folder that holds it and its config.json";
    let message = match mistaken_format(bytes).or(is_safetensors.then_some(safetensors)) {
        Some(found) => format!("this is not a GGUF file but {found}"),
        None => {
            let start = bytes[..bytes.len().min(32)].escape_ascii();
            format!("this is not a GGUF file: it starts with \"{start}\"")
        }
    };
    Err(Error::format(path, message))
}

fn check_version(path: &Path, version: u32) -> Result<()> {
    let message = match version {
        2 | 3 => return Ok(()),
        _ if (1..=3).contains(&version.swap_bytes()) => {
            "this GGUF file is big-endian; use a little-endian one".to_owned()
        }
        _ => format!("this is GGUF version {version}, but only versions 2 and 3 can be read"),
    };
    Err(Error::format(path, message))
}

/// Reads what follows a tensor's name. The offset counts from the start of the data.
fn read_tensor(reader: &mut Reader, name: &str, alignment: usize) -> Result<(TensorInfo, u64)> {
    let rank: u32 = reader.scalar()?;
    if rank as usize > Shape::MAX_RANK {
        return Err(reader.error(format!("{rank} axes are more than {}", Shape::MAX_RANK)));
    }
    let mut extents = vec![0; rank as usize];
    for extent in extents.iter_mut().rev() {
        *extent = reader.scalar::<u64>()?.try_into().unwrap_or(usize::MAX);
    }
    let id: u32 = reader.scalar()?;
    let Some(&dtype) = DType::ALL.iter().find(|dtype| dtype.gguf_id() == Some(id)) else {
        let reason = match id {
            4 | 5 | 31..=33 | 36..=38 => "has been withdrawn from GGUF; quantize the model again",
            9 | 15 => "(Q8_1 or Q8_K) is for intermediate results, not for files",
            _ => "is unknown; the file is damaged, or newer than this version of vkgraph",
        };
        return Err(reader.error(format!("type {id} {reason}")));
    };
    let offset: u64 = reader.scalar()?;
    if !offset.is_multiple_of(alignment as u64) {
        return Err(reader.error(format!("offset {offset} is off the alignment of {alignment}")));
    }
    Ok((TensorInfo::new(name, dtype, extents), offset))
}
