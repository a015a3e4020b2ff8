//! The handle of an open device.

use std::any::Any;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::backend::Backend;
use super::info::{DeviceId, DeviceInfo};
use super::tuning_file;
use crate::dtype::TensorInfo;
use crate::error::{Error, Result};
use crate::limits::Limits;
use crate::options::Options;

/// An open device, with the [`Limits`] and [`Options`] by which it compiles graphs. Clones share
/// the device, and it closes when they and all that was made on it are gone.
///
/// ```
/// use vkgraph::{DType, Device, Graph, Weights};
///
/// let graph = Graph::new();
/// let x = graph.input("x", DType::F32, [3]);
/// graph.output("y", x * x + 1.0);
///
/// let mut program = Device::best()?.compile(&graph, &Weights::default())?;
/// program.set("x", &[1.0_f32, 2.0, 3.0])?;
/// program.compute()?;
/// assert_eq!(program.get::<f32>("y")?, [2.0, 5.0, 10.0]);
/// # Ok::<(), vkgraph::Error>(())
/// ```
#[derive(Clone)]
pub struct Device {
    opened: Arc<Opened>,
    limits: Arc<Limits>,
    options: Arc<Options>,
}

/// What the clones of a [`Device`] share.
pub(super) struct Opened {
    pub backend: Box<dyn Backend>,
    pub info: DeviceInfo,
    pub fallback_reason: Option<String>,
    pub cache_folder: Option<PathBuf>,
}

impl Device {
    pub(super) fn new(opened: Opened) -> Self {
        let limits = Arc::new(opened.info.limits.clone());
        let tuning =
            opened.cache_folder.as_ref().map(|folder| tuning_file::read(folder, &opened.info));
        let options = Options { tuning: tuning.unwrap_or_default(), ..Options::default() };
        Self { opened: Arc::new(opened), limits, options: Arc::new(options) }
    }

    /// What the device is.
    pub fn info(&self) -> &DeviceInfo {
        &self.opened.info
    }

    /// Why [`best`](Self::best) chose the CPU, if it did.
    pub fn fallback_reason(&self) -> Option<&str> {
        self.opened.fallback_reason.as_deref()
    }

    /// What plans may rely on. The CPU heeds only `memory_bytes`.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// How graphs are compiled.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The same device, with its limits [lowered](Limits::lowered). Both can use the same weights
    /// and state.
    ///
    /// ```
    /// let small = vkgraph::Device::best()?.with_limits("memory_bytes=1048576,no_f16")?;
    /// assert!(small.free_memory() <= 1 << 20);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a group, or for a list that [`Limits::lowered`] refuses.
    pub fn with_limits(&self, list: &str) -> Result<Self> {
        if self.info().id == DeviceId::Group {
            return Err(Error::Invalid("lower the limits of a group's members instead".to_owned()));
        }
        Ok(Self { limits: Arc::new(self.limits.lowered(list)?), ..self.clone() })
    }

    /// The same device, with other options. Both can use the same weights and state.
    #[must_use]
    pub fn with_options(&self, options: Options) -> Self {
        Self { options: Arc::new(options), ..self.clone() }
    }

    /// How many more bytes can be allocated, within `memory_bytes` and what the driver, or for the
    /// CPU the host, has free.
    pub fn free_memory(&self) -> u64 {
        self.backend().free_memory(&self.limits)
    }

    /// Whether weights from a file take none of the [free memory](Self::free_memory), because the
    /// system pages them in and out. That holds for the CPU unless its `memory_bytes` is lowered,
    /// and for a group with such a member.
    pub fn pages_weights(&self) -> bool {
        self.backend().pages_weights(&self.limits)
    }

    /// How many pipelines the device has built since it was opened. The CPU builds none.
    /// If it keeps rising, see [`Specialization`](crate::Specialization).
    pub fn pipelines_built(&self) -> usize {
        self.backend().pipelines_built()
    }

    /// How many bytes a weight or a state tensor takes here.
    pub fn footprint(&self, info: &TensorInfo) -> u64 {
        self.backend().footprint(info)
    }

    pub(super) fn cache_folder(&self) -> Option<&Path> {
        self.opened.cache_folder.as_deref()
    }

    pub(super) fn backend(&self) -> &dyn Backend {
        &*self.opened.backend
    }

    /// The back end, if it is a `T`.
    pub(super) fn backend_as<T: Backend>(&self) -> Option<&T> {
        (self.backend() as &dyn Any).downcast_ref()
    }

    /// Refuses `thing`, which was made on `owner`, if this device cannot reach it.
    pub(super) fn check_owns(&self, owner: &Self, thing: fmt::Arguments) -> Result<()> {
        let (ours, theirs) = (self.info().id, owner.info().id);
        let problem = if ours != theirs {
            format!("{thing} is on {theirs}, but the graph is compiled for {ours}")
        } else if ours != DeviceId::Cpu && !Arc::ptr_eq(&self.opened, &owner.opened) {
            format!("{thing} belongs to another opening of {ours}; clone one `Device` instead")
        } else {
            return Ok(());
        };
        Err(Error::Invalid(problem))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let DeviceInfo { id, name, .. } = self.info();
        f.debug_struct("Device").field("id", id).field("name", name).finish_non_exhaustive()
    }
}
