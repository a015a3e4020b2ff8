//! Reads safetensors: one file, or the shards of a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;

use super::mapping::{cut_short, map, mistaken_format};
use super::tensor_map::TensorMap;
use super::text::{json_complaint, read_json};
use crate::dtype::{DType, Shape, TensorInfo, check_storable};
use crate::error::{Error, Result};

pub(super) const SINGLE_FILE: &str = "model.safetensors";
pub(super) const INDEX_FILE: &str = "model.safetensors.index.json";

/// Room for 200,000 tensors in one file. Parsing can take some 50 times a header's size.
const MAX_HEADER_BYTES: u64 = 32 << 20;
const MAX_NAME_BYTES: usize = 1 << 10;

/// An open safetensors file, or the shards of a checkpoint. Clones share the mapping.
#[derive(Clone, Debug)]
pub struct Safetensors {
    tensors: TensorMap,
    /// Tensors that no `TensorInfo` can describe, each with the reason. Checkpoints often hold
    /// a mask or the like that nobody reads, so these are errors only when asked for.
    unreadable: BTreeMap<String, String>,
    metadata: BTreeMap<String, String>,
}

#[derive(Deserialize)]
pub(super) struct Index {
    /// Each tensor's file.
    pub weight_map: BTreeMap<String, String>,
}

impl Safetensors {
    /// Opens a file of any name, or a folder that holds `model.safetensors` or shards of it.
    /// No other program may change the files while they are open.
    ///
    /// # Errors
    /// [`Error::Io`] if a file cannot be read, and [`Error::Format`] if one is damaged or missing.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (unreadable, metadata) = Default::default();
        let mut files = Self { tensors: TensorMap::new(path), unreadable, metadata };
        if !path.is_dir() {
            files.add_file(path)?;
        } else if path.join(SINGLE_FILE).exists() {
            files.add_file(&path.join(SINGLE_FILE))?;
        } else if path.join(INDEX_FILE).exists() {
            files.add_shards(&path.join(INDEX_FILE))?;
        } else {
            let message = format!("this folder holds neither {SINGLE_FILE} nor {INDEX_FILE}");
            return Err(Error::format(path, message));
        }
        Ok(files)
    }

    /// The path that was opened.
    pub fn path(&self) -> &Path {
        self.tensors.path()
    }

    /// The files that were read.
    pub fn paths(&self) -> impl Iterator<Item = std::path::PathBuf> {
        let index = self.path().is_dir().then(|| self.path().join(INDEX_FILE));
        self.tensors.paths().map(Path::to_owned).chain(index)
    }

    /// An entry of the header's `__metadata__`.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }

    /// The tensors that can be read, in the order of their data.
    pub fn tensors(&self) -> &[TensorInfo] {
        self.tensors.tensors()
    }

    /// The names of all tensors, whether they can be read or not.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let readable = self.tensors().iter().map(|info| &info.name);
        readable.chain(self.unreadable.keys()).map(String::as_str)
    }

    /// Whether the name is one of [`Self::names`].
    pub fn contains(&self, name: &str) -> bool {
        self.unreadable.contains_key(name) || self.tensors.info(name).is_ok()
    }

    /// A tensor's type and shape.
    ///
    /// # Errors
    /// If there is no such tensor, or [`DType`] lacks its type.
    pub fn info(&self, name: &str) -> Result<&TensorInfo> {
        match self.unreadable.get(name) {
            Some(reason) => Err(Error::format(self.path(), format!("tensor {name:?}: {reason}"))),
            None => self.tensors.info(name),
        }
    }

    /// A tensor's bytes, which need not be aligned.
    ///
    /// # Errors
    /// Those of [`Self::info`].
    pub fn data(&self, name: &str) -> Result<&[u8]> {
        self.tensors.data(&self.info(name)?.name)
    }

    pub(crate) fn release(&self, bytes: &[u8]) {
        self.tensors.release(bytes);
    }

    fn add_shards(&mut self, index_path: &Path) -> Result<()> {
        let Index { weight_map } = read_json(index_path)?;
        let mut names = weight_map.keys().chain(weight_map.values());
        names.try_for_each(|name| check_name(index_path, name))?;
        for shard in weight_map.values().collect::<BTreeSet<_>>() {
            if Path::new(shard).file_name() != Some(shard.as_ref()) {
                let message = format!("the shard {shard:?} is not a plain file name");
                return Err(Error::format(index_path, message));
            }
            let path = index_path.with_file_name(shard);
            if !path.exists() {
                return Err(Error::format(index_path, format!("the shard {shard:?} is missing")));
            }
            self.add_file(&path)?;
        }
        let present: BTreeSet<_> = self.names().collect();
        match weight_map.iter().find(|(name, _)| !present.contains(name.as_str())) {
            Some((name, shard)) => {
                Err(Error::format(index_path, format!("tensor {name:?} is not in {shard:?}")))
            }
            None => Ok(()),
        }
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let file = map(path)?;
        let (header, data_start) = read_header(path, &file)?;
        self.metadata.extend(header.metadata().clone().into_iter().flatten());
        let mut tensors = Vec::new();
        for name in header.offset_keys() {
            let Some(stored) = header.info(&name) else { continue };
            check_name(path, &name)?;
            if stored.shape.len() > Shape::MAX_RANK {
                let reason = format!("it has more than {} axes", Shape::MAX_RANK);
                self.unreadable.insert(name, reason);
                continue;
            }
            let shape = Shape::from(&stored.shape[..]);
            let dtype = dtype_of(stored.dtype)
                .and_then(|dtype| check_storable(dtype, &shape).map(|()| dtype));
            let start = data_start.saturating_add(stored.data_offsets.0 as u64);
            match dtype {
                Ok(dtype) => tensors.push((TensorInfo::new(name, dtype, shape), start)),
                Err(reason) => drop(self.unreadable.insert(name, reason)),
            }
        }
        self.tensors.add_file(path, file, tensors)
    }
}

fn check_name(path: &Path, name: &str) -> Result<()> {
    if name.len() > MAX_NAME_BYTES {
        return Err(Error::format(path, format!("a name is longer than {MAX_NAME_BYTES} bytes")));
    }
    Ok(())
}

/// The header, whose offsets agree with its shapes, and where the data starts.
fn read_header(path: &Path, file: &[u8]) -> Result<(Metadata, u64)> {
    let len = file.first_chunk().map(|&len| u64::from_le_bytes(len));
    let Some(len) = len.filter(|&len| len <= u32::MAX.into() && !file.starts_with(b"GGUF")) else {
        let found = mistaken_format(file).or(file.starts_with(b"GGUF").then_some("GGUF"));
        let found = found.map(|found| format!(" but {found}")).unwrap_or_default();
        return Err(Error::format(path, format!("this is not a safetensors file{found}")));
    };
    if len > MAX_HEADER_BYTES {
        let message = format!("a header of {len} bytes is over the limit of {MAX_HEADER_BYTES}");
        return Err(Error::format(path, message));
    }
    let end = 8 + len;
    let json = file.get(8..end as usize);
    let json = json.ok_or_else(|| cut_short(path, "its header", end, file.len()))?;
    let header = serde_json::from_slice(json).map_err(|cause| {
        Error::format(
            path,
            format!("the safetensors header is damaged: {}", json_complaint(&cause)),
        )
    })?;
    Ok((header, end))
}

fn dtype_of(dtype: Dtype) -> Result<DType, String> {
    Ok(match dtype {
        Dtype::F32 => DType::F32,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::BF16,
        Dtype::F64 => DType::F64,
        Dtype::I8 => DType::I8,
        Dtype::I16 => DType::I16,
        Dtype::I32 => DType::I32,
        Dtype::I64 => DType::I64,
        Dtype::U8 => DType::U8,
        Dtype::BOOL => DType::Bool,
        other => return Err(format!("its type {other} is not supported")),
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use safetensors::tensor::TensorView;

    use super::*;

    fn file(tensors: &[(&str, Dtype, &[usize], &[u8])]) -> Vec<u8> {
        let views = tensors.iter().map(|&(name, dtype, shape, data)| {
            (name, TensorView::new(dtype, shape.to_vec(), data).unwrap())
        });
        safetensors::serialize(views, None).unwrap()
    }

    fn error(path: &Path) -> String {
        Safetensors::open(path).unwrap_err().to_string()
    }

    #[test]
    fn shards_are_read_as_one() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
        assert!(error(folder.path()).contains("neither"));

        write("1", &file(&[("a", Dtype::I8, &[1, 2], &[1, 2]), ("m", Dtype::F8_E5M2, &[1], &[1])]));
        let index = concat!('\u{feff}', r#"{"weight_map": {"a": "1", "m": "1", "b": "2"}}"#);
        write(INDEX_FILE, index.as_bytes());
        assert!(error(folder.path()).contains(r#"shard "2" is missing"#));

        write("2", &file(&[("b", Dtype::BF16, &[], &[3, 4])]));
        let shards = Safetensors::open(folder.path()).unwrap();
        assert_eq!(shards.names().collect::<Vec<_>>(), ["a", "b", "m"]);
        assert_eq!(shards.info("a").unwrap(), &TensorInfo::new("a", DType::I8, [1, 2]));
        assert_eq!(shards.data("b").unwrap(), [3, 4]);
        assert!(shards.data("m").unwrap_err().to_string().contains("F8_E5M2"));

        write(INDEX_FILE, br#"{"weight_map": {"a": "1", "b": "1"}}"#);
        assert!(error(folder.path()).contains(r#"tensor "b" is not in "1""#));
        write(INDEX_FILE, br#"{"weight_map": {"a": "../1"}}"#);
        assert!(error(folder.path()).contains("not a plain file name"));
    }

    #[test]
    fn damaged_files_are_named_for_what_they_are() {
        let folder = tempfile::tempdir().unwrap();
        let whole = file(&[("a", Dtype::F32, &[2], &[0; 8])]);
        let wrong_size = String::from_utf8(whole.clone()).unwrap().replace("[2]", "[1]");
        let cases: [(&[u8], &str); 5] = [
            (&whole[..whole.len() - 1], "cut short"),
            (&whole[..20], "cut short"),
            (wrong_size.as_bytes(), "header is damaged"),
            (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
            (b"GGUF\x03\0\0\0", "but GGUF"),
        ];
        for (bytes, expected) in cases {
            let path = folder.path().join("weights");
            fs::write(&path, bytes).unwrap();
            assert!(error(&path).contains(expected), "{}", error(&path));
        }
    }
}
