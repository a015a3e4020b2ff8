//! Running inside another Vulkan application: on its device, in its buffers, and between its
//! semaphores. `examples/embed_in_vulkan/` does all three.
//!
//! [`Device::adopt`] takes the device, [`Device::import_state`] and [`Device::import_weights`] the
//! buffers, and [`Program::submit_between`] the semaphores. Nothing of the application's is ever
//! destroyed.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex};

/// The version of `ash` whose types this module takes.
pub use ash;
use ash::vk;

use super::backend::Run;
use super::catalog::Catalog;
use super::device::Device;
use super::info::DeviceOptions;
use super::program::Program;
use super::state::State;
use super::vulkan::{self, Gpu, GpuState};
use super::weights::Weights;
use crate::backend::vulkan::{Adapter, Context, HostQueue, Instance, Semaphores, Tensors};
use crate::dtype::{TensorInfo, planar};
use crate::error::{Error, Result};

/// An application's device and queue, and what it enabled on them.
///
/// The device needs Vulkan 1.2 and the feature `timelineSemaphore`. Each tier that is declared
/// makes kernels faster, and is used if the hardware suits it.
#[derive(Clone)]
#[non_exhaustive]
pub struct HostDevice<'a> {
    entry: &'a ash::Entry,
    instance: &'a ash::Instance,
    physical_device: vk::PhysicalDevice,
    device: &'a ash::Device,
    queue_family: u32,
    queue: vk::Queue,
    /// The instance's `apiVersion`: 1.2 unless it is changed.
    pub api_version: u32,
    /// vkgraph holds this while it submits. The application must hold it whenever it uses the
    /// queue, if another thread may be in a call of vkgraph; and never during a call of its own.
    pub queue_lock: Arc<Mutex<()>>,
    /// Whether `subgroupSizeControl` and `computeFullSubgroups` are enabled.
    pub subgroups: bool,
    /// Whether `shaderFloat16`, `storageBuffer16BitAccess` and
    /// `uniformAndStorageBuffer16BitAccess` are enabled.
    pub f16: bool,
    /// Whether `shaderIntegerDotProduct` is enabled.
    pub int_dot: bool,
    /// Whether `cooperativeMatrix`, `vulkanMemoryModel` and `vulkanMemoryModelDeviceScope` are
    /// enabled. They are of use only with `subgroups` and `f16`.
    pub coopmat: bool,
}

impl<'a> HostDevice<'a> {
    /// A device with no tier enabled, and a compute queue of the given family.
    pub fn new(
        entry: &'a ash::Entry,
        instance: &'a ash::Instance,
        physical_device: vk::PhysicalDevice,
        device: &'a ash::Device,
        queue_family: u32,
        queue: vk::Queue,
    ) -> Self {
        Self {
            entry,
            instance,
            physical_device,
            device,
            queue_family,
            queue,
            api_version: vk::API_VERSION_1_2,
            queue_lock: Arc::default(),
            subgroups: false,
            f16: false,
            int_dot: false,
            coopmat: false,
        }
    }

    /// The tiers that are not enabled, as a list for `Limits::lowered`.
    fn missing_tiers(&self) -> String {
        let tiers = [
            (self.subgroups, "no_subgroups"),
            (self.f16, "no_f16"),
            (self.int_dot, "no_int_dot"),
            (self.coopmat, "no_coopmat"),
        ];
        tiers.map(|(is_enabled, item)| if is_enabled { "" } else { item }).join(",")
    }
}

impl fmt::Debug for HostDevice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostDevice").field("device", &self.device.handle()).finish_non_exhaustive()
    }
}

/// A tensor in an application's buffer, with its elements side by side in row-major order.
#[derive(Clone, Debug)]
pub struct HostTensor {
    info: TensorInfo,
    buffer: vk::Buffer,
    bytes: Range<u64>,
}

impl HostTensor {
    /// The tensor starts where `bytes` does, on a multiple of
    /// [`binding_alignment`](crate::Limits::binding_alignment). The range must hold its size
    /// rounded up to 16 bytes. It cannot be quantized, since that layout is private.
    pub fn new(info: TensorInfo, buffer: vk::Buffer, bytes: Range<u64>) -> Self {
        Self { info, buffer, bytes }
    }

    fn check(&self, alignment: u32) -> Result<()> {
        let Self { info, buffer, bytes } = self;
        let needed = planar::tensor_bytes(info);
        let problem = if info.dtype.is_quantized() {
            "it is quantized".to_owned()
        } else if *buffer == vk::Buffer::null() {
            "its buffer is null".to_owned()
        } else if !bytes.start.is_multiple_of(alignment.into()) {
            format!("its offset {} is not a multiple of {alignment}", bytes.start)
        } else if bytes.end.saturating_sub(bytes.start) < needed {
            format!("it takes {needed} bytes, but has {bytes:?}")
        } else {
            return Ok(());
        };
        Err(Error::Invalid(format!("{info} cannot be imported: {problem}")))
    }
}

/// Running inside another Vulkan application: see [`interop`](self).
impl Device {
    /// Runs on an application's device and queue.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the instance, the device or the queue lacks what every kernel needs.
    ///
    /// # Safety
    ///
    /// The handles are valid and belong together, and what `host` declares is true. They outlive
    /// the result, its clones, and all that is made on it. The queue is used only as
    /// [`queue_lock`](HostDevice::queue_lock) says.
    pub unsafe fn adopt(host: &HostDevice<'_>, options: &DeviceOptions) -> Result<Self> {
        if host.api_version < vk::API_VERSION_1_2 {
            return Err(Error::Unsupported("the instance must be for Vulkan 1.2".to_owned()));
        }
        // SAFETY: the caller's promise.
        let instance = unsafe { Instance::adopt(host.entry, host.instance, host.api_version) };
        let mut adapter = Adapter::find(&instance, host.physical_device, host.queue_family)?;
        adapter.limits = adapter.limits.lowered(&host.missing_tiers())?;
        let info = vulkan::info(&adapter);
        let queue = HostQueue { raw: host.queue, lock: host.queue_lock.clone() };
        // SAFETY: the caller's promise.
        let context = unsafe { Context::adopt(adapter, host.device, queue, options.timeout) }?;
        Self::on_context(context, info, options)
    }

    /// A [`State`] of the `own` tensors, which are allocated and zeroed, and then the `imported`
    /// ones, which keep their contents. Graphs read and write those in place.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if a range is misaligned, too short or overlaps another, or a tensor is
    /// quantized. [`Error::Unsupported`] unless this is a single Vulkan device.
    ///
    /// # Safety
    ///
    /// Each buffer is of this device, has the usages `STORAGE_BUFFER`, `TRANSFER_SRC` and
    /// `TRANSFER_DST`, and has memory for its range. It outlives the result and its programs.
    /// While vkgraph uses a range, the queue's family owns it, and nothing else writes it, or reads
    /// it unless it is a weight. No program has two imports that overlap.
    pub unsafe fn import_state(
        &self,
        own: &[TensorInfo],
        imported: &[HostTensor],
    ) -> Result<State> {
        // SAFETY: the caller's promise.
        let (catalog, tensors) = unsafe { self.import("state tensor", own, imported) }?;
        Ok(State::new(self, catalog, Arc::new(GpuState::new(tensors)), true))
    }

    /// [`Weights`] that graphs read in place. The application may change them between runs.
    ///
    /// # Errors
    ///
    /// As for [`import_state`](Self::import_state).
    ///
    /// # Safety
    ///
    /// As for [`import_state`](Self::import_state), but the usage `STORAGE_BUFFER` is enough.
    pub unsafe fn import_weights(&self, imported: &[HostTensor]) -> Result<Weights> {
        // SAFETY: the caller's promise.
        let (catalog, tensors) = unsafe { self.import("weight", &[], imported) }?;
        Ok(Weights::new(self, catalog, Arc::new(tensors)))
    }

    unsafe fn import(
        &self,
        noun: &'static str,
        own: &[TensorInfo],
        imported: &[HostTensor],
    ) -> Result<(Catalog, Tensors)> {
        let infos = own.iter().chain(imported.iter().map(|tensor| &tensor.info));
        let catalog = Catalog::new(noun, infos.cloned().collect())?;
        let context = &self.as_gpu("import buffers")?.context;
        imported.iter().try_for_each(|tensor| tensor.check(self.limits().binding_alignment))?;
        check_disjoint(imported)?;

        let mut tensors = Tensors::allocate(context, "the state", own, self.limits())?;
        tensors.zero()?;
        for HostTensor { info, buffer, bytes } in imported {
            // SAFETY: the caller's promise, and the range was checked.
            unsafe { tensors.import(info, *buffer, bytes.start) }?;
        }
        Ok((catalog, tensors))
    }

    pub(super) fn as_gpu(&self, action: &str) -> Result<&Gpu> {
        let refusal = || Error::Unsupported(format!("{} cannot {action}", self.info().id));
        self.backend_as().ok_or_else(refusal)
    }
}

/// The planner assumes that different tensors never share memory when it places barriers.
fn check_disjoint(imported: &[HostTensor]) -> Result<()> {
    let mut sorted: Vec<_> = imported.iter().collect();
    sorted.sort_by_key(|tensor| (tensor.buffer, tensor.bytes.start));
    for [a, b] in sorted.array_windows() {
        if a.buffer == b.buffer && a.bytes.start + planar::tensor_bytes(&a.info) > b.bytes.start {
            return Err(Error::Invalid(format!("{} and {} overlap", a.info, b.info)));
        }
    }
    Ok(())
}

impl Program {
    /// Like [`submit`](Self::submit), but the run starts after `waits` and ends with `signals`.
    /// Each semaphore comes with its value, which is ignored for a binary one.
    ///
    /// Later calls on the device queue up behind the run, and the time spent waiting counts towards
    /// [`DeviceOptions::timeout`]. After an error, nothing is signalled.
    ///
    /// # Errors
    ///
    /// As for [`submit`](Self::submit), and [`Error::Unsupported`] on the CPU or a group.
    ///
    /// # Safety
    ///
    /// The semaphores are of this device, may be waited for and signalled as `vkQueueSubmit`
    /// requires, and live until the run is done.
    pub unsafe fn submit_between(
        &mut self,
        waits: &[(vk::Semaphore, u64)],
        signals: &[(vk::Semaphore, u64)],
    ) -> Result<()> {
        self.state().0.device.as_gpu("use semaphores")?;
        self.start(Run::Between(Semaphores { waits, signals }))
    }
}
