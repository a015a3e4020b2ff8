//! Finding and opening devices.

use std::collections::HashSet;
use std::sync::Arc;

use super::device::{Device, Opened};
use super::info::{DeviceId, DeviceInfo, DeviceOptions};
use super::{cpu, self_check, vulkan};
use crate::backend::vulkan::{Adapter, Context};
use crate::error::{Error, Result};

impl Device {
    /// The Vulkan devices that can be opened, and then the CPU.
    pub fn list() -> Vec<DeviceInfo> {
        let adapters = vulkan::adapters().unwrap_or_default();
        adapters.iter().flatten().map(vulkan::info).chain([cpu::info()]).collect()
    }

    /// The GPUs in the order in which [`best`](Self::best) tries them, each under its best driver.
    pub fn list_gpus() -> Vec<DeviceInfo> {
        let mut gpus: Vec<_> = vulkan::candidates().0.iter().map(vulkan::info).collect();
        let mut seen = HashSet::new();
        gpus.retain(|gpu| gpu.pci_address.clone().is_none_or(|address| seen.insert(address)));
        gpus
    }

    /// Opens a discrete GPU, else an integrated one, else the CPU; never a software driver.
    ///
    /// # Errors
    ///
    /// None at present: if no GPU opens, [`fallback_reason`](Self::fallback_reason) says why.
    pub fn best() -> Result<Self> {
        Self::open_with(None, &DeviceOptions::default())
    }

    /// Opens a given device.
    ///
    /// ```
    /// use vkgraph::{Device, DeviceKind};
    ///
    /// let device = Device::open("cpu".parse()?)?;
    /// assert_eq!(device.info().kind, DeviceKind::Cpu);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if there is no such device, [`Error::Vulkan`] without a loader or a
    /// driver, and [`Error::Unsupported`] if the device lacks what every kernel needs, or
    /// fails the [self-check](Self::self_check) on the baseline.
    pub fn open(id: DeviceId) -> Result<Self> {
        Self::open_with(Some(id), &DeviceOptions::default())
    }

    /// Opens a given device, or for `None` the [`best`](Self::best).
    ///
    /// # Errors
    ///
    /// As for [`open`](Self::open).
    pub fn open_with(id: Option<DeviceId>, options: &DeviceOptions) -> Result<Self> {
        let (candidates, mut reasons) = match id {
            Some(DeviceId::Cpu) => return Ok(Self::cpu(None)),
            Some(DeviceId::Vulkan(index)) => return Self::gpu(vulkan::adapter(index)?, options),
            Some(DeviceId::Group) => {
                return Err(Error::Invalid("a group is made from open devices".to_owned()));
            }
            None => vulkan::candidates(),
        };
        for adapter in candidates {
            match Self::gpu(adapter, options) {
                Ok(device) => return Ok(device),
                Err(error) => reasons.insert(0, error.to_string()),
            }
        }
        if reasons.is_empty() {
            reasons.push("no Vulkan driver found a GPU".to_owned());
        }
        Ok(Self::cpu(Some(reasons.join("; "))))
    }

    fn gpu(mut adapter: Adapter, options: &DeviceOptions) -> Result<Self> {
        if options.statistics {
            adapter.capture_statistics();
        }
        let info = vulkan::info(&adapter);
        Self::on_context(Context::open(adapter, options.timeout)?, info, options)
    }

    pub(super) fn on_context(
        context: Arc<Context>,
        info: DeviceInfo,
        options: &DeviceOptions,
    ) -> Result<Self> {
        let cache_folder = options.cache.folder();
        let pipeline_folder = cache_folder.as_deref().filter(|_| !options.statistics);
        let backend = Box::new(vulkan::Gpu::new(context, pipeline_folder)?);
        let device = Self::new(Opened { backend, info, fallback_reason: None, cache_folder });
        if options.self_check { self_check::admit(&device) } else { Ok(device) }
    }

    fn cpu(fallback_reason: Option<String>) -> Self {
        let info = cpu::info();
        let backend = Box::new(cpu::Cpu::new(&info.limits));
        Self::new(Opened { backend, info, fallback_reason, cache_folder: None })
    }
}
