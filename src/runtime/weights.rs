//! Immutable tensors on a device.

use std::borrow::Cow;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use rayon::prelude::*;

use super::backend::{WeightMemory, WeightSource};
use super::catalog::{Catalog, missing};
use super::device::Device;
use crate::dtype::{DType, TensorInfo};
use crate::error::{Error, Result};
use crate::formats::Safetensors;
use crate::formats::gguf::Gguf;

const NOUN: &str = "weight";

/// Immutable tensors on a device, which any number of programs can read. Clones share them.
///
/// The default is the empty set, which suits every device.
#[derive(Clone, Default)]
pub struct Weights(Option<Arc<Set>>);

struct Set {
    device: Device,
    catalog: Catalog,
    memory: WeightMemory,
}

impl Weights {
    pub(super) fn new(device: &Device, catalog: Catalog, memory: WeightMemory) -> Self {
        Self(Some(Arc::new(Set { device: device.clone(), catalog, memory })))
    }

    /// A tensor's type and shape, for [`Graph::weight`](crate::Graph::weight).
    ///
    /// # Errors
    /// [`Error::NotFound`], with the nearest names.
    pub fn info(&self, name: &str) -> Result<&TensorInfo> {
        let set = self.0.as_ref().ok_or_else(|| missing(NOUN, name, []))?;
        Ok(&set.catalog.tensors()[set.catalog.find(name)?])
    }

    /// Whether a tensor has this name.
    pub fn contains(&self, name: &str) -> bool {
        self.0.as_ref().is_some_and(|set| set.catalog.position(name).is_some())
    }

    /// Every tensor, in the order of loading.
    pub fn tensors(&self) -> &[TensorInfo] {
        self.0.as_ref().map_or(&[], |set| set.catalog.tensors())
    }

    /// The one of `sets` that holds a weight which a graph declares, and its position there.
    pub(super) fn locate<'a>(
        sets: &[&'a Self],
        declared: &TensorInfo,
        device: &Device,
    ) -> Result<(&'a WeightMemory, usize)> {
        let name = &declared.name;
        let loaded = sets.iter().filter_map(|weights| weights.0.as_ref());
        let mut holders = loaded.filter(|set| set.catalog.position(name).is_some());
        let Some(set) = holders.next() else {
            return Err(missing(NOUN, name, sets.iter().flat_map(|weights| weights.tensors())));
        };
        if holders.any(|other| !Arc::ptr_eq(set, other)) {
            return Err(Error::Invalid(format!("two sets of weights hold {name:?}")));
        }
        device.check_owns(&set.device, format_args!("weight {name:?}"))?;
        Ok((&set.memory, set.catalog.find_declared(declared)?))
    }

    /// The memory that holds a weight, and its place there.
    pub(super) fn memory_of(&self, name: &str) -> Option<(&WeightMemory, usize)> {
        let set = self.0.as_ref()?;
        Some((&set.memory, set.catalog.position(name)?))
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Weights").field("tensors", &self.tensors().len()).finish_non_exhaustive()
    }
}

/// Loading weights. A Vulkan device copies them. The CPU keeps files mapped, so no other program
/// may change those while the weights live.
impl Device {
    /// Loads every tensor of a GGUF file.
    ///
    /// # Errors
    /// [`Error::Io`] or [`Error::Format`] if the file cannot be read, and [`Error::OutOfMemory`].
    pub fn load_gguf(&self, path: impl AsRef<Path>) -> Result<Weights> {
        self.load_from_gguf(&Gguf::open(path)?, |_| true)
    }

    /// Loads those tensors of an open file for which `keep` is true.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`] if the tensors do not fit.
    pub fn load_from_gguf(
        &self,
        file: &Gguf,
        keep: impl Fn(&TensorInfo) -> bool,
    ) -> Result<Weights> {
        let tensors = file.tensors().iter().filter(|info| keep(info)).cloned().collect();
        self.load(Catalog::new(NOUN, tensors)?, WeightSource::Gguf(file.clone()))
    }

    /// Loads a safetensors file, or a folder with `model.safetensors` or its shards. Tensors of
    /// types that [`DType`](crate::DType) lacks are left out.
    ///
    /// # Errors
    /// [`Error::Io`] or [`Error::Format`] if the file cannot be read, and [`Error::OutOfMemory`].
    pub fn load_safetensors(&self, path: impl AsRef<Path>) -> Result<Weights> {
        let files = Safetensors::open(path)?;
        self.load(Catalog::new(NOUN, files.tensors().to_vec())?, WeightSource::Safetensors(files))
    }

    /// Like [`load_safetensors`](Self::load_safetensors), but rounds the float tensors that have
    /// two or more axes to `dtype`. Biases and gains, which are small, keep their type.
    ///
    /// ```no_run
    /// use vkgraph::{DType, Device};
    ///
    /// let weights = Device::best()?.load_safetensors_as("t5-small", DType::F16)?;
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of `load_safetensors`; [`Error::Invalid`] if `dtype` is not `F32`, `F16` or `BF16`;
    /// and [`Error::NotFinite`] if a value is too large for it.
    pub fn load_safetensors_as(&self, path: impl AsRef<Path>, dtype: DType) -> Result<Weights> {
        if !dtype.is_float() {
            return Err(Error::Invalid(format!("weights load as F32, F16 or BF16, not {dtype}")));
        }
        let files = Safetensors::open(path)?;
        let (mut tensors, mut slices) = (files.tensors().to_vec(), Vec::new());
        for info in &mut tensors {
            let mut bytes = Cow::Borrowed(files.data(&info.name)?);
            let is_float = info.dtype.is_float() || info.dtype == DType::F64;
            if is_float && info.shape.len() > 1 && info.dtype != dtype {
                let rounded = rounded(info, &bytes, dtype)?;
                files.release(&bytes);
                (bytes, info.dtype) = (rounded.into(), dtype);
            }
            slices.push(bytes);
        }
        self.load(Catalog::new(NOUN, tensors)?, WeightSource::Slices(slices))
    }

    /// Copies tensors from memory. Their bytes are laid out as in GGUF.
    ///
    /// # Errors
    /// [`Error::Mismatch`] if a slice has the wrong length, [`Error::Invalid`] if a name repeats or
    /// a shape does not suit its type, and [`Error::OutOfMemory`].
    pub fn load_slices<'a>(
        &self,
        tensors: impl IntoIterator<Item = (TensorInfo, &'a [u8])>,
    ) -> Result<Weights> {
        let (infos, slices): (_, Vec<_>) = tensors.into_iter().unzip();
        let catalog = Catalog::new(NOUN, infos)?;
        for (info, bytes) in catalog.tensors().iter().zip(&slices) {
            catalog.find_bytes(&info.name, bytes.len())?;
        }
        self.load(catalog, WeightSource::Slices(slices.into_iter().map(Into::into).collect()))
    }

    pub(super) fn load(&self, catalog: Catalog, source: WeightSource) -> Result<Weights> {
        let memory = self.backend().load(catalog.tensors(), source, self.limits())?;
        Ok(Weights::new(self, catalog, memory))
    }
}

/// The bytes of a float tensor in another float type.
fn rounded(info: &TensorInfo, bytes: &[u8], dtype: DType) -> Result<Vec<u8>> {
    const CHUNK_LEN: usize = 1 << 16;
    let mut rounded = vec![0; dtype.bytes(info.shape.elements())];
    let chunks = bytes.par_chunks(info.dtype.bytes(CHUNK_LEN));
    chunks.zip(rounded.par_chunks_mut(dtype.bytes(CHUNK_LEN))).try_for_each(|(from, to)| {
        let values = info.dtype.decode(from)?;
        to.copy_from_slice(&dtype.encode(&values)?);
        let overflows = |(old, new): &(f32, f32)| old.is_finite() && !new.is_finite();
        match values.into_iter().zip(dtype.decode(to)?).find(overflows) {
            Some((value, _)) => Err(Error::NotFinite(format!(
                "weight {info} holds {value}, which is too large for {dtype}; use a wider type"
            ))),
            None => Ok(()),
        }
    })?;
    Ok(rounded)
}
