//! The least that stands for a Vulkan application: a device, a buffer and a semaphore.

use std::error::Error;
use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};

use vkgraph::interop::ash::{self, ext, khr, vk};

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The messages of the validation layer, if the loader's environment switches that on.
pub static COMPLAINTS: AtomicUsize = AtomicUsize::new(0);

pub const BUFFER_BYTES: u64 = 4096;

pub struct Application {
    pub entry: ash::Entry,
    pub instance: ash::Instance,
    pub physical_device: vk::PhysicalDevice,
    pub device: ash::Device,
    pub queue_family: u32,
    pub queue: vk::Queue,
    pub buffer: vk::Buffer,
    pub timeline: vk::Semaphore,
    memory: vk::DeviceMemory,
    pool: vk::CommandPool,
    messenger: vk::DebugUtilsMessengerEXT,
}

impl Application {
    /// Opens the first device, with the one feature that vkgraph needs.
    pub fn new() -> Result<Self> {
        // SAFETY: each object is made from a valid description, on objects that are alive.
        unsafe {
            let entry = ash::Entry::load()?;
            let (instance, messenger) = create_instance(&entry)?;
            let physical_device =
                *instance.enumerate_physical_devices()?.first().ok_or("there is no device")?;
            let families = instance.get_physical_device_queue_family_properties(physical_device);
            let queue_family = (families.iter())
                .position(|family| family.queue_flags.contains(vk::QueueFlags::COMPUTE))
                .ok_or("there is no compute queue")? as u32;
            let queues = [vk::DeviceQueueCreateInfo::default()
                .queue_family_index(queue_family)
                .queue_priorities(&[1.0])];
            let offered = instance.enumerate_device_extension_properties(physical_device)?;
            let extensions = if_offered(khr::portability_subset::NAME, &offered);
            let mut features =
                vk::PhysicalDeviceVulkan12Features::default().timeline_semaphore(true);
            let info = vk::DeviceCreateInfo::default()
                .queue_create_infos(&queues)
                .enabled_extension_names(extensions.as_slice())
                .push_next(&mut features);
            let device = instance.create_device(physical_device, &info, None)?;

            let types = instance.get_physical_device_memory_properties(physical_device);
            let (buffer, memory) = create_buffer(&device, types.memory_types_as_slice())?;
            let mut kind =
                vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
            let semaphore = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
            let pool = vk::CommandPoolCreateInfo::default().queue_family_index(queue_family);
            Ok(Self {
                queue: device.get_device_queue(queue_family, 0),
                timeline: device.create_semaphore(&semaphore, None)?,
                pool: device.create_command_pool(&pool, None)?,
                entry,
                instance,
                physical_device,
                device,
                queue_family,
                buffer,
                memory,
                messenger,
            })
        }
    }

    /// Stands for rendering: once the timeline is at `after`, writes `values` into the buffer, and
    /// moves the timeline on by one.
    pub fn draw(&self, offset: u64, values: &[f32], after: u64) -> Result<()> {
        let Self { device, pool, queue, buffer, timeline, .. } = self;
        let (timeline, waits, signals) = ([*timeline], [after], [after + 1]);
        let mut counts = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(&waits)
            .signal_semaphore_values(&signals);
        let one =
            vk::CommandBufferAllocateInfo::default().command_pool(*pool).command_buffer_count(1);
        // SAFETY: the commands are valid, and no other thread uses the pool or the queue.
        unsafe {
            let commands = device.allocate_command_buffers(&one)?;
            device.begin_command_buffer(commands[0], &Default::default())?;
            device.cmd_update_buffer(commands[0], *buffer, offset, bytemuck::cast_slice(values));
            device.end_command_buffer(commands[0])?;
            let info = vk::SubmitInfo::default()
                .wait_semaphores(&timeline)
                .wait_dst_stage_mask(&[vk::PipelineStageFlags::ALL_COMMANDS])
                .command_buffers(&commands)
                .signal_semaphores(&timeline)
                .push_next(&mut counts);
            Ok(device.queue_submit(*queue, &[info], vk::Fence::null())?)
        }
    }

    /// Stands for presenting: once the timeline is at `after`, reads from the buffer.
    pub fn read<const LEN: usize>(&self, offset: u64, after: u64) -> Result<[f32; LEN]> {
        let Self { device, pool, queue, timeline, memory, .. } = self;
        let (timeline, waits) = ([*timeline], [after]);
        let mut counts = vk::TimelineSemaphoreSubmitInfo::default().wait_semaphore_values(&waits);
        let one =
            vk::CommandBufferAllocateInfo::default().command_pool(*pool).command_buffer_count(1);
        let to_host = [vk::MemoryBarrier::default().dst_access_mask(vk::AccessFlags::HOST_READ)];
        let (all, host) = (vk::PipelineStageFlags::ALL_COMMANDS, vk::PipelineStageFlags::HOST);
        // SAFETY: as in `draw`, and the memory is coherent and is read while the queue is idle.
        unsafe {
            let commands = device.allocate_command_buffers(&one)?;
            device.begin_command_buffer(commands[0], &Default::default())?;
            device.cmd_pipeline_barrier(
                commands[0],
                all,
                host,
                Default::default(),
                &to_host,
                &[],
                &[],
            );
            device.end_command_buffer(commands[0])?;
            let stages = [all];
            let info = vk::SubmitInfo::default()
                .wait_semaphores(&timeline)
                .wait_dst_stage_mask(&stages)
                .command_buffers(&commands)
                .push_next(&mut counts);
            device.queue_submit(*queue, &[info], vk::Fence::null())?;
            device.queue_wait_idle(*queue)?;
            let start = device.map_memory(*memory, offset, 4 * LEN as u64, Default::default())?;
            let values = start.cast::<[f32; LEN]>().read();
            device.unmap_memory(*memory);
            Ok(values)
        }
    }
}

impl Drop for Application {
    fn drop(&mut self) {
        // SAFETY: the device is idle, and all of vkgraph's objects on it were dropped before.
        unsafe {
            self.device.device_wait_idle().ok();
            self.device.destroy_command_pool(self.pool, None);
            self.device.destroy_semaphore(self.timeline, None);
            self.device.destroy_buffer(self.buffer, None);
            self.device.free_memory(self.memory, None);
            self.device.destroy_device(None);
            ext::debug_utils::Instance::new(&self.entry, &self.instance)
                .destroy_debug_utils_messenger(self.messenger, None);
            self.instance.destroy_instance(None);
        }
    }
}

fn if_offered(
    name: &std::ffi::CStr,
    offered: &[vk::ExtensionProperties],
) -> Option<*const std::ffi::c_char> {
    offered.iter().any(|it| it.extension_name_as_c_str() == Ok(name)).then_some(name.as_ptr())
}

fn create_instance(entry: &ash::Entry) -> Result<(ash::Instance, vk::DebugUtilsMessengerEXT)> {
    use vk::DebugUtilsMessageSeverityFlagsEXT as Severity;
    // SAFETY: the descriptions are valid, and ask only for what the loader has.
    unsafe {
        let offered = entry.enumerate_instance_extension_properties(None)?;
        let portability = if_offered(khr::portability_enumeration::NAME, &offered);
        let extensions = [&[ext::debug_utils::NAME.as_ptr()], portability.as_slice()].concat();
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
        let mut info = vk::InstanceCreateInfo::default()
            .application_info(&application)
            .enabled_extension_names(&extensions);
        if portability.is_some() {
            info.flags = vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR;
        }
        let instance = entry.create_instance(&info, None)?;
        let listener = vk::DebugUtilsMessengerCreateInfoEXT::default()
            .message_severity(Severity::WARNING | Severity::ERROR)
            .message_type(vk::DebugUtilsMessageTypeFlagsEXT::VALIDATION)
            .pfn_user_callback(Some(hear));
        let messenger = ext::debug_utils::Instance::new(entry, &instance)
            .create_debug_utils_messenger(&listener, None)?;
        Ok((instance, messenger))
    }
}

fn create_buffer(
    device: &ash::Device,
    types: &[vk::MemoryType],
) -> Result<(vk::Buffer, vk::DeviceMemory)> {
    use vk::{BufferUsageFlags as Usage, MemoryPropertyFlags as Memory};
    let usage = Usage::STORAGE_BUFFER | Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
    let info = vk::BufferCreateInfo::default().size(BUFFER_BYTES).usage(usage);
    // SAFETY: the memory is what the buffer asks for.
    unsafe {
        let buffer = device.create_buffer(&info, None)?;
        let needs = device.get_buffer_memory_requirements(buffer);
        let suits = |(index, it): &(u32, &vk::MemoryType)| {
            needs.memory_type_bits >> index & 1 == 1
                && it.property_flags.contains(Memory::HOST_VISIBLE | Memory::HOST_COHERENT)
        };
        let (index, _) = (0..).zip(types).find(suits).ok_or("the host can reach no memory")?;
        let info =
            vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(index);
        let memory = device.allocate_memory(&info, None)?;
        device.bind_buffer_memory(buffer, memory, 0)?;
        Ok((buffer, memory))
    }
}

unsafe extern "system" fn hear(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT,
    _: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: Vulkan passes a valid message.
    eprintln!("{:?}", unsafe { (*data).message_as_c_str() }.unwrap_or_default());
    COMPLAINTS.fetch_add(1, Ordering::Relaxed);
    vk::FALSE
}
