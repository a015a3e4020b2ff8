//! The loader, the instance, and the validation layer's messages.

use std::ffi::{CStr, c_void};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ash::prelude::VkResult;
use ash::{ext, khr, vk};

use super::loader::LOADER;
use crate::error::{Error, Result};

/// Loaders and drivers have had races between threads that open and close instances.
static LIFECYCLE: Mutex<()> = Mutex::new(());

/// Ignores poisoning: no lock of the back end guards data that a panic could leave half changed.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The error for a call that failed.
pub(super) fn failure(action: &str, result: vk::Result) -> Error {
    match result {
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
        | vk::Result::ERROR_OUT_OF_HOST_MEMORY
        | vk::Result::ERROR_OUT_OF_POOL_MEMORY
        | vk::Result::ERROR_FRAGMENTED_POOL
        | vk::Result::ERROR_FRAGMENTATION
        | vk::Result::ERROR_MEMORY_MAP_FAILED
        | vk::Result::ERROR_TOO_MANY_OBJECTS => {
            Error::OutOfMemory(format!("the driver could not {action} ({result:?})"))
        }
        vk::Result::ERROR_DEVICE_LOST => Error::DeviceLost(format!("could not {action}")),
        _ => Error::Vulkan(format!("could not {action} ({result:?})")),
    }
}

/// The names of some extensions.
pub(super) struct Extensions(pub Vec<vk::ExtensionProperties>);

impl Extensions {
    pub fn has(&self, name: &CStr) -> bool {
        self.0.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name))
    }
}

/// The first message of the validation layer that was not yet reported.
#[derive(Default)]
pub(super) struct ValidationErrors(Mutex<Option<String>>);

impl ValidationErrors {
    pub fn check(&self) -> Result<()> {
        let message = lock(&self.0).take();
        message.map_or(Ok(()), |text| Err(Error::Internal(format!("Vulkan validation: {text}"))))
    }
}

/// Each device gets an instance of its own, so that it gets only its own validation messages.
pub(crate) struct Instance {
    pub(super) entry: ash::Entry,
    pub(super) raw: ash::Instance,
    pub(super) version: u32,
    pub(super) debug_utils: Option<ext::debug_utils::Instance>,
    pub(super) validation_errors: Arc<ValidationErrors>,
    messenger: vk::DebugUtilsMessengerEXT,
    /// False for an application's instance.
    is_owned: bool,
    #[cfg(test)]
    pub(super) faults: super::faults::Faults,
}

impl Instance {
    /// Layers are switched on from outside, by the loader's environment variables.
    pub fn new() -> Result<Arc<Self>> {
        let entry = LOADER.as_ref().map_err(|cause| {
            Error::Vulkan(format!("there is no loader ({cause}); install your GPU's Vulkan driver"))
        })?;
        let mut instance = Self::create(entry).map_err(|result| match result {
            vk::Result::ERROR_INCOMPATIBLE_DRIVER => Error::Vulkan(
                "there is no driver for version 1.2 or later; install your GPU's".to_owned(),
            ),
            _ => failure("create an instance", result),
        })?;
        if let Some(debug_utils) = &instance.debug_utils {
            use vk::DebugUtilsMessageSeverityFlagsEXT as Severity;
            let info = vk::DebugUtilsMessengerCreateInfoEXT::default()
                .message_severity(Severity::WARNING | Severity::ERROR)
                .message_type(vk::DebugUtilsMessageTypeFlagsEXT::VALIDATION)
                .pfn_user_callback(Some(on_message))
                .user_data(Arc::as_ptr(&instance.validation_errors).cast_mut().cast());
            // SAFETY: the extension is enabled, and `validation_errors` outlives the messenger.
            instance.messenger = unsafe { debug_utils.create_debug_utils_messenger(&info, None) }
                .map_err(|result| failure("create a debug messenger", result))?;
        }
        Ok(Arc::new(instance))
    }

    /// # Safety
    ///
    /// `raw` was created from `entry` for this version of Vulkan, and outlives the result.
    pub unsafe fn adopt(entry: &ash::Entry, raw: &ash::Instance, version: u32) -> Arc<Self> {
        Arc::new(Self::wrap(entry, raw.clone(), version.min(vk::API_VERSION_1_3)))
    }

    fn wrap(entry: &ash::Entry, raw: ash::Instance, version: u32) -> Self {
        Self {
            entry: entry.clone(),
            raw,
            version,
            debug_utils: None,
            validation_errors: Arc::default(),
            messenger: vk::DebugUtilsMessengerEXT::null(),
            is_owned: false,
            #[cfg(test)]
            faults: Default::default(),
        }
    }

    /// Makes a Vulkan call that allocates. Its error reads "could not {action}".
    pub(super) fn call<T>(&self, action: &str, call: impl FnOnce() -> VkResult<T>) -> Result<T> {
        #[cfg(test)]
        self.faults.allocation().map_err(|result| failure(action, result))?;
        call().map_err(|result| failure(action, result))
    }

    fn create(entry: &ash::Entry) -> Result<Self, vk::Result> {
        let _guard = lock(&LIFECYCLE);
        // SAFETY: these only query the loader.
        let (version, offered) = unsafe {
            let version = entry.try_enumerate_instance_version()?.unwrap_or(vk::API_VERSION_1_0);
            (version, Extensions(entry.enumerate_instance_extension_properties(None)?))
        };
        if version < vk::API_VERSION_1_2 {
            return Err(vk::Result::ERROR_INCOMPATIBLE_DRIVER);
        }
        let version = version.min(vk::API_VERSION_1_3);
        let wanted = [ext::debug_utils::NAME, khr::portability_enumeration::NAME];
        let names: Vec<_> =
            wanted.into_iter().filter(|name| offered.has(name)).map(CStr::as_ptr).collect();
        let application =
            vk::ApplicationInfo::default().engine_name(c"vkgraph").api_version(version);
        let mut info = vk::InstanceCreateInfo::default()
            .application_info(&application)
            .enabled_extension_names(&names);
        if offered.has(khr::portability_enumeration::NAME) {
            info.flags = vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR;
        }
        // SAFETY: `info` asks only for what is offered.
        let raw = unsafe { entry.create_instance(&info, None) }?;
        let mut instance = Self::wrap(entry, raw, version);
        instance.is_owned = true;
        if offered.has(ext::debug_utils::NAME) {
            instance.debug_utils = Some(ext::debug_utils::Instance::new(entry, &instance.raw));
        }
        Ok(instance)
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        if !self.is_owned {
            return;
        }
        let _guard = lock(&LIFECYCLE);
        // SAFETY: every device holds an `Arc` of its instance, so none is left.
        unsafe {
            if let Some(debug_utils) = &self.debug_utils {
                debug_utils.destroy_debug_utils_messenger(self.messenger, None);
            }
            self.raw.destroy_instance(None);
        }
    }
}

unsafe extern "system" fn on_message(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT,
    validation_errors: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: Vulkan passes a valid message, and the pointer that `Instance::new` gave it.
    let (id, message, validation_errors) = unsafe {
        let validation_errors = &*validation_errors.cast::<ValidationErrors>();
        ((*data).message_id_name_as_c_str(), (*data).message_as_c_str(), validation_errors)
    };
    let [id, message] = [id, message].map(|text| text.unwrap_or_default().to_string_lossy());
    tracing::warn!("Vulkan validation: {id}: {message}");
    lock(&validation_errors.0).get_or_insert_with(|| format!("{id}: {message}"));
    vk::FALSE
}
