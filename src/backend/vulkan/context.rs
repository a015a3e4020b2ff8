//! An open device, and the ownership of what is made on it.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use ash::prelude::VkResult;
use ash::{ext, khr, vk};

use super::adapter::Adapter;
use super::allocator::Allocator;
use super::queue::{HostQueue, Queue};
use crate::backend::memory_budget::{MemoryBudget, Reservation};
use crate::error::{Error, Result};
use crate::limits::Limits;

/// An open device. The fields drop in order: the device after its allocator, then the instance.
pub(crate) struct Context {
    pub(super) allocator: Allocator,
    pub(super) queue: Queue,
    pub(super) device: Device,
    pub(super) adapter: Adapter,
    /// Present if a layer or a debugger is attached.
    pub(super) labels: Option<ext::debug_utils::Device>,
    /// Present if pipelines capture their statistics.
    pub(super) statistics: Option<khr::pipeline_executable_properties::Device>,
    memory: MemoryBudget,
}

/// A logical device. It closes when dropped, unless it is an application's.
pub(super) struct Device {
    raw: ash::Device,
    is_owned: bool,
}

impl Deref for Device {
    type Target = ash::Device;

    fn deref(&self) -> &ash::Device {
        &self.raw
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: whatever was made on the device is gone, because it held the `Context`.
            unsafe { self.raw.destroy_device(None) };
        }
    }
}

impl Context {
    /// `timeout` bounds a wait in which no submission finishes.
    pub fn open(adapter: Adapter, timeout: Duration) -> Result<Arc<Self>> {
        let device = Device { raw: adapter.create_device()?, is_owned: true };
        Self::new(adapter, device, None, timeout)
    }

    /// # Safety
    ///
    /// `device` was opened on `adapter` with what its limits promise and with `queue`, and
    /// outlives the result.
    pub unsafe fn adopt(
        adapter: Adapter,
        device: &ash::Device,
        queue: HostQueue,
        timeout: Duration,
    ) -> Result<Arc<Self>> {
        Self::new(adapter, Device { raw: device.clone(), is_owned: false }, Some(queue), timeout)
    }

    fn new(
        adapter: Adapter,
        device: Device,
        queue: Option<HostQueue>,
        timeout: Duration,
    ) -> Result<Arc<Self>> {
        // Parameters drop in reverse order, so on an error the device closes before its instance.
        let instance = &adapter.instance;
        let has_tool = instance.debug_utils.is_some() && !adapter.tools().is_empty();
        let context = Self {
            allocator: Allocator::new(&adapter, &device)?,
            queue: Queue::new(&adapter, &device, queue, timeout)?,
            labels: has_tool.then(|| ext::debug_utils::Device::new(&instance.raw, &device)),
            statistics: adapter
                .captures_statistics
                .then(|| khr::pipeline_executable_properties::Device::new(&instance.raw, &device)),
            device,
            adapter,
            memory: MemoryBudget::default(),
        };
        context.check()?;
        Ok(Arc::new(context))
    }

    /// As [`Adapter::identity`].
    pub fn identity(&self) -> String {
        self.adapter.identity()
    }

    pub fn free_memory(&self, limits: &Limits) -> u64 {
        self.budget(limits).saturating_sub(self.memory.used())
    }

    /// Reserves device memory before it is allocated, because drivers overcommit and then become
    /// very slow or lose the device.
    pub(super) fn reserve(
        &self,
        purpose: &str,
        bytes: u64,
        limits: &Limits,
    ) -> Result<Reservation> {
        self.check()?;
        self.memory.reserve(purpose, bytes, if bytes == 0 { u64::MAX } else { self.budget(limits) })
    }

    fn budget(&self, limits: &Limits) -> u64 {
        let heaps = self.allocator.device.iter();
        let headroom: Option<u64> = heaps.map(|it| self.adapter.heap_headroom(it.heap)).sum();
        limits.memory_bytes.min(headroom.unwrap_or(u64::MAX).saturating_add(self.memory.used()))
    }

    /// Fails if the device is lost, or if the validation layer has reported a problem.
    pub(super) fn check(&self) -> Result<()> {
        if let Some(cause) = self.queue.loss_cause() {
            return Err(Error::DeviceLost(format!("{cause}; open a new `Device`")));
        }
        self.adapter.instance.validation_errors.check()
    }

    /// Makes a Vulkan call that allocates. Its error reads "could not {action}".
    pub(super) fn call<T>(
        &self,
        action: &str,
        call: impl FnOnce(&ash::Device) -> VkResult<T>,
    ) -> Result<T> {
        self.adapter.instance.call(action, || call(&self.device))
    }

    #[cfg(test)]
    pub(super) fn faults(&self) -> &super::faults::Faults {
        &self.adapter.instance.faults
    }

    /// Makes an object that is destroyed when dropped.
    pub(super) fn create<H: Handle>(
        self: &Arc<Self>,
        action: &str,
        call: impl FnOnce(&ash::Device) -> VkResult<H>,
    ) -> Result<Owned<H>> {
        Ok(Owned { raw: self.call(action, call)?, context: self.clone() })
    }

    /// Whether objects may be destroyed. After a time-out the device may still be using them, so
    /// they are leaked, and the device with them.
    pub(super) fn can_destroy(self: &Arc<Self>) -> bool {
        let is_hung = self.queue.is_hung();
        if is_hung {
            std::mem::forget(self.clone());
        }
        !is_hung
    }
}

pub(super) trait Handle: Copy {
    /// # Safety
    ///
    /// The object is `device`'s, and is not in use.
    unsafe fn destroy(self, device: &ash::Device);
}

macro_rules! handles {
    ($($handle:ident => $destroy:ident,)*) => {$(
        impl Handle for vk::$handle {
            unsafe fn destroy(self, device: &ash::Device) {
                // SAFETY: the caller's promise.
                unsafe { device.$destroy(self, None) }
            }
        }
    )*};
}

handles! {
    CommandPool => destroy_command_pool,
    DescriptorPool => destroy_descriptor_pool,
    DescriptorSetLayout => destroy_descriptor_set_layout,
    Pipeline => destroy_pipeline,
    PipelineCache => destroy_pipeline_cache,
    PipelineLayout => destroy_pipeline_layout,
    QueryPool => destroy_query_pool,
    ShaderModule => destroy_shader_module,
}

/// A Vulkan object that is destroyed when dropped. The `Commands` that use it must drop first.
pub(super) struct Owned<H: Handle> {
    pub raw: H,
    pub context: Arc<Context>,
}

impl<H: Handle> Drop for Owned<H> {
    fn drop(&mut self) {
        if self.context.can_destroy() {
            // SAFETY: the commands that used it waited for their submissions when dropped.
            unsafe { self.raw.destroy(&self.context.device) };
        }
    }
}
