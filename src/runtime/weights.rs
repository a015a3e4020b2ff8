//! Immutable tensors on a device.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::backend::{Source, WeightMemory};
use super::catalog::{Catalog, missing};
use super::device::Device;
use crate::dtype::TensorInfo;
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
    pub fn info(&self, name: &str) -> Result<&TensorInfo> {
        let set = self.0.as_ref().ok_or_else(|| missing(NOUN, name, []))?;
        Ok(&set.catalog.tensors()[set.catalog.find(name)?])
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
    pub fn load_gguf(&self, path: impl AsRef<Path>) -> Result<Weights> {
        self.load_from_gguf(&Gguf::open(path)?, |_| true)
    }

    /// Loads those tensors of an open file for which `keep` is true.
    pub fn load_from_gguf(
        &self,
        file: &Gguf,
        keep: impl Fn(&TensorInfo) -> bool,
    ) -> Result<Weights> {
        let tensors = file.tensors().iter().filter(|info| keep(info)).cloned().collect();
        self.load(Catalog::new(NOUN, tensors)?, Source::Gguf(file.clone()))
    }

    /// Loads a safetensors file, or a folder with `model.safetensors` or its shards. Tensors of
    /// types that [`DType`](crate::DType) lacks are left out.
    pub fn load_safetensors(&self, path: impl AsRef<Path>) -> Result<Weights> {
        let files = Safetensors::open(path)?;
        self.load(Catalog::new(NOUN, files.tensors().to_vec())?, Source::Safetensors(files))
    }

    /// Copies tensors from memory. Their bytes are laid out as in GGUF.
    pub fn load_slices<'a>(
        &self,
        tensors: impl IntoIterator<Item = (TensorInfo, &'a [u8])>,
    ) -> Result<Weights> {
        let (infos, slices): (_, Vec<_>) = tensors.into_iter().unzip();
        let catalog = Catalog::new(NOUN, infos)?;
        for (info, bytes) in catalog.tensors().iter().zip(&slices) {
            catalog.find_bytes(&info.name, bytes.len())?;
        }
        self.load(catalog, Source::Slices(slices.into_iter().map(Into::into).collect()))
    }

    pub(super) fn load(&self, catalog: Catalog, source: Source) -> Result<Weights> {
        let memory = self.backend().load(catalog.tensors(), source, self.limits())?;
        Ok(Weights::new(self, catalog, memory))
    }
}
