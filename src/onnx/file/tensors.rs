//! The data of a file's tensors, which is in the file or beside it.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;

use super::proto;
use crate::formats::map;
use crate::onnx::array::{Array, Type, check_shape};
use crate::onnx::ensure;
use crate::{Error, Result, Shape};

pub(super) struct Tensors<'a> {
    model: &'a Path,
    /// The files of external data, by the paths through which they were opened.
    pub files: BTreeMap<PathBuf, Bytes>,
}

impl<'a> Tensors<'a> {
    pub fn new(model: &'a Path) -> Self {
        Self { model, files: BTreeMap::new() }
    }

    pub fn read(&mut self, tensor: &proto::Tensor) -> Result<Array> {
        let (name, kind) = (&tensor.name, Type::numbered(tensor.kind.into())?);
        let extents = tensor.extents.iter().map(|&extent| usize::try_from(extent).ok());
        let shape: Shape = (extents.collect::<Option<_>>())
            .ok_or_else(|| Error::Invalid(format!("the tensor {name:?} has a negative extent")))?;
        check_shape(&shape)?;

        let bits = match kind {
            Type::U4 | Type::I4 => 4,
            Type::U16 | Type::I16 => 16,
            _ => 8 * kind.dtype().block_bytes(),
        };
        let needed = (shape.elements() * bits).div_ceil(8);
        let bytes = match kind {
            _ if tensor.is_external => self.external(tensor, needed)?,
            _ if !tensor.raw.is_empty() => tensor.raw.clone(),
            Type::F32 => Bytes::copy_from_slice(bytemuck::cast_slice(&tensor.floats)),
            Type::F64 => Bytes::copy_from_slice(bytemuck::cast_slice(&tensor.doubles)),
            Type::I64 => Bytes::copy_from_slice(bytemuck::cast_slice(&tensor.ints)),
            _ => {
                let low_bytes = |word: &i32| word.to_le_bytes().into_iter().take(bits.div_ceil(8));
                tensor.words.iter().flat_map(low_bytes).collect()
            }
        };
        let len = bytes.len();
        ensure!(len == needed, "the tensor {name:?}, {kind:?} {shape}, has {len} bytes of data");

        let nibbles = bytes.iter().flat_map(|&byte| [byte << 4, byte]).take(shape.elements());
        let pairs = bytes.as_chunks().0.iter();
        let bytes = match kind {
            Type::U4 => nibbles.map(|high| high >> 4).collect(),
            Type::I4 => nibbles.map(|high| (high.cast_signed() >> 4).cast_unsigned()).collect(),
            Type::U16 => {
                pairs.flat_map(|&x| i32::from(u16::from_le_bytes(x)).to_le_bytes()).collect()
            }
            Type::I16 => {
                pairs.flat_map(|&x| i32::from(i16::from_le_bytes(x)).to_le_bytes()).collect()
            }
            _ => bytes,
        };
        Ok(Array { is_constant: true, ..Array::new(kind, kind.dtype(), shape, bytes) })
    }

    fn external(&mut self, tensor: &proto::Tensor, needed: usize) -> Result<Bytes> {
        let name = &tensor.name;
        let number = |key: &str, default: usize| match entry(tensor, key) {
            None => Ok(default),
            Some(text) => (text.parse())
                .map_err(|_| Error::Invalid(format!("the {key} of {name:?} is {text:?}"))),
        };
        let (offset, len) = (number("offset", 0)?, number("length", needed)?);
        let path = self.model.with_file_name("").join(location(tensor)?);
        if !self.files.contains_key(&path) {
            self.check_inside(&path)?;
            self.files.insert(path.clone(), Bytes::from_owner(map(&path)?));
        }
        let (file, end) = (&self.files[&path], offset.saturating_add(len));
        if end > file.len() {
            let what = format!("the tensor {name:?}");
            return Err(crate::formats::cut_short(&path, &what, end as u64, file.len()));
        }
        Ok(file.slice(offset..end))
    }

    /// A link may lead only to the model's folder, or to the one that holds the model's own bytes,
    /// which is how the hub's cache stores both.
    fn check_inside(&self, path: &Path) -> Result<()> {
        let real = |path: &Path| path.canonicalize().map_err(Error::io(path));
        let folders =
            [real(&self.model.with_file_name("."))?, real(self.model)?.with_file_name("")];
        let target = real(path)?;
        ensure!(
            folders.iter().any(|folder| target.starts_with(folder)),
            "the external data {} is a link that leads out of the model's folder",
            path.display()
        );
        Ok(())
    }
}

fn entry<'a>(tensor: &'a proto::Tensor, key: &str) -> Option<&'a str> {
    tensor.external.iter().find(|entry| entry.key == key).map(|entry| &*entry.value)
}

/// The file of a tensor's external data, relative to the model's folder.
pub(super) fn location(tensor: &proto::Tensor) -> Result<&str> {
    let location = entry(tensor, "location").unwrap_or_default();
    let mut parts = Path::new(location).components();
    ensure!(
        !location.is_empty()
            && !location.contains(char::is_control)
            && parts.all(|part| matches!(part, Component::Normal(_) | Component::CurDir)),
        "the data of {:?} is said to be in {location:?}, which is not in the model's folder",
        tensor.name
    );
    Ok(location)
}
