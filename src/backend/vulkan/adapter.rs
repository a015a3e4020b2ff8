//! Reads what a physical device offers, and turns it into `Limits`.

use std::ffi::CStr;
use std::sync::Arc;

use ash::{amd, ext, khr, nv, vk};

use super::choice::{self, Candidate, Cores, MemoryType};
use super::instance::{Extensions, Instance, failure};
use super::maker::{Maker, Reported, Shape};
use crate::error::{Error, Result};
use crate::limits::{DeviceKind, Limits};

/// A physical device that meets the baseline.
pub(crate) struct Adapter {
    /// Its position in the loader's list.
    pub index: usize,
    pub name: String,
    pub driver: String,
    pub pci_address: Option<String>,
    pub kind: DeviceKind,
    pub limits: Limits,
    driver_id: vk::DriverId,
    pub(super) instance: Arc<Instance>,
    pub(super) raw: vk::PhysicalDevice,
    pub(super) extensions: Extensions,
    pub(super) properties: vk::PhysicalDeviceProperties,
    pub(super) memory_types: Vec<MemoryType>,
    pub(super) queue_family: u32,
    /// Whether our own kernels can and must ask for buffer access without bounds checks.
    pub(super) waives_bounds_checks: bool,
    /// The valid bits of a timestamp, or 0 if the queue has none.
    pub(super) timestamp_bits: u32,
    /// Whether a pipeline can require a subgroup size.
    pub(super) can_require_subgroup_size: bool,
    /// Whether kernels can and must demand IEEE's Inf, NaN and signed zeros in `f32`.
    pub(super) asks_for_special_values: bool,
    /// Whether the device is to be opened with `VK_KHR_pipeline_executable_properties`.
    pub(super) captures_statistics: bool,
}

/// The features and properties that the driver reports. Those of missing extensions stay zero.
#[derive(Default)]
struct Capabilities {
    features_1_1: vk::PhysicalDeviceVulkan11Features<'static>,
    features_1_2: vk::PhysicalDeviceVulkan12Features<'static>,
    size_features: vk::PhysicalDeviceSubgroupSizeControlFeatures<'static>,
    dot_features: vk::PhysicalDeviceShaderIntegerDotProductFeatures<'static>,
    matrix_features: vk::PhysicalDeviceCooperativeMatrixFeaturesKHR<'static>,
    core_1_1: vk::PhysicalDeviceVulkan11Properties<'static>,
    core_1_2: vk::PhysicalDeviceVulkan12Properties<'static>,
    sizes: vk::PhysicalDeviceSubgroupSizeControlProperties<'static>,
    dot: vk::PhysicalDeviceShaderIntegerDotProductProperties<'static>,
    matrix: vk::PhysicalDeviceCooperativeMatrixPropertiesKHR<'static>,
    buffers: vk::PhysicalDeviceMaintenance4Properties<'static>,
    nvidia: vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV<'static>,
    amd: vk::PhysicalDeviceShaderCorePropertiesAMD<'static>,
    pci: vk::PhysicalDevicePCIBusInfoPropertiesEXT<'static>,
}

fn text<E>(string: Result<&CStr, E>) -> String {
    string.unwrap_or_default().to_string_lossy().into_owned()
}

fn all(features: &[vk::Bool32]) -> bool {
    features.iter().all(|&feature| feature == vk::TRUE)
}

impl Adapter {
    /// Every physical device, or why it cannot be used.
    pub fn list(instance: &Arc<Instance>) -> Result<Vec<Result<Self>>> {
        // SAFETY: the instance is alive.
        let devices = match unsafe { instance.raw.enumerate_physical_devices() } {
            // How the loader says that drivers are installed, but none has hardware.
            Err(vk::Result::ERROR_INITIALIZATION_FAILED) => Vec::new(),
            devices => devices.map_err(|result| failure("list the devices", result))?,
        };
        Ok(devices
            .into_iter()
            .enumerate()
            .map(|(at, raw)| Self::new(instance, at, raw, None))
            .collect())
    }

    /// A physical device on which an application has opened a queue of this family.
    pub fn find(instance: &Arc<Instance>, raw: vk::PhysicalDevice, family: u32) -> Result<Self> {
        // SAFETY: the instance is alive.
        let devices = unsafe { instance.raw.enumerate_physical_devices() }
            .map_err(|result| failure("list the devices", result))?;
        let not_found = || Error::Invalid("the physical device is not the instance's".to_owned());
        let index = devices.iter().position(|&device| device == raw).ok_or_else(not_found)?;
        Self::new(instance, index, raw, Some(family as usize))
    }

    fn new(
        instance: &Arc<Instance>,
        index: usize,
        raw: vk::PhysicalDevice,
        family: Option<usize>,
    ) -> Result<Self> {
        // SAFETY: these are queries of one of the instance's devices.
        let (properties, families, memory, extensions) = unsafe {
            (
                instance.raw.get_physical_device_properties(raw),
                instance.raw.get_physical_device_queue_family_properties(raw),
                instance.raw.get_physical_device_memory_properties(raw),
                instance.raw.enumerate_device_extension_properties(raw),
            )
        };
        let name = text(properties.device_name_as_c_str());
        let lacks = |what: &str| Error::Unsupported(format!("{name} lacks {what}"));
        if properties.api_version < vk::API_VERSION_1_2 {
            return Err(lacks("Vulkan 1.2; update its driver"));
        }
        let is_adopted = family.is_some();
        let abilities = families.iter().map(|family| family.queue_flags);
        let family = family.or_else(|| choice::queue_family(abilities.clone()));
        let family = family.ok_or_else(|| lacks("a compute queue"))?;
        if !abilities.clone().nth(family).is_some_and(|can| can.contains(vk::QueueFlags::COMPUTE)) {
            return Err(lacks(&format!("a compute queue in family {family}")));
        }
        let has_clock = properties.limits.timestamp_period > 0.0;
        let memory_types = (0..).zip(memory.memory_types_as_slice()).map(|(index, memory_type)| {
            let (flags, heap) = (memory_type.property_flags, memory_type.heap_index as usize);
            MemoryType { index, flags, heap, heap_bytes: memory.memory_heaps[heap].size }
        });
        let mut adapter = Self {
            index,
            name: name.clone(),
            driver: String::new(),
            pci_address: None,
            kind: match properties.device_type {
                vk::PhysicalDeviceType::DISCRETE_GPU => DeviceKind::Discrete,
                vk::PhysicalDeviceType::INTEGRATED_GPU => DeviceKind::Integrated,
                vk::PhysicalDeviceType::CPU => DeviceKind::Software,
                _ => DeviceKind::Virtual,
            },
            limits: Limits::default(),
            driver_id: vk::DriverId::default(),
            instance: instance.clone(),
            raw,
            extensions: Extensions(
                extensions.map_err(|result| failure("list extensions", result))?,
            ),
            properties,
            memory_types: memory_types.collect(),
            queue_family: family as u32,
            waives_bounds_checks: false,
            timestamp_bits: if has_clock { families[family].timestamp_valid_bits } else { 0 },
            can_require_subgroup_size: false,
            asks_for_special_values: false,
            captures_statistics: false,
        };

        let caps = adapter.capabilities();
        if !all(&[caps.features_1_2.timeline_semaphore]) {
            return Err(lacks("timeline semaphores"));
        }
        let driver = [caps.core_1_2.driver_name_as_c_str(), caps.core_1_2.driver_info_as_c_str()];
        adapter.driver = driver.map(text).join(" ");
        adapter.driver_id = caps.core_1_2.driver_id;
        adapter.pci_address = adapter.extensions.has(ext::pci_bus_info::NAME).then(|| {
            let pci = &caps.pci;
            format!(
                "{:04x}:{:02x}:{:02x}.{:x}",
                pci.pci_domain, pci.pci_bus, pci.pci_device, pci.pci_function
            )
        });
        adapter.can_require_subgroup_size =
            caps.sizes.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE);
        // NVIDIA's driver preserves them by default, and decoding is 3% slower with the request.
        adapter.asks_for_special_values =
            all(&[caps.core_1_2.shader_signed_zero_inf_nan_preserve_float32])
                && caps.core_1_2.driver_id != vk::DriverId::NVIDIA_PROPRIETARY;
        // It also checks bounds without robust access, which makes a step of 8 tokens 27% slower.
        adapter.waives_bounds_checks = caps.core_1_2.driver_id == vk::DriverId::NVIDIA_PROPRIETARY
            && adapter.extensions.has(ext::pipeline_robustness::NAME)
            && !is_adopted;
        adapter.limits = adapter.read_limits(&caps);
        if adapter.limits.check().is_err() {
            return Err(lacks("8 storage buffers, 128 invocations or 16 KiB of shared memory"));
        }
        Ok(adapter)
    }

    /// Names the product and the build of its driver, in a form that suits a file.
    pub fn identity(&self) -> String {
        let vk::PhysicalDeviceProperties { vendor_id, device_id, driver_version, .. } =
            self.properties;
        let uuid = u128::from_be_bytes(self.properties.pipeline_cache_uuid);
        format!("{vendor_id:x}-{device_id:x}-{driver_version:x}-{uuid:032x}")
    }

    pub fn candidate(&self) -> Candidate {
        Candidate {
            kind: self.kind,
            memory_bytes: self.limits.memory_bytes,
            product: [self.properties.vendor_id, self.properties.device_id],
            driver: self.driver_id,
        }
    }

    /// Has the device's pipelines capture their statistics, if the driver offers that.
    pub fn capture_statistics(&mut self) {
        self.captures_statistics = self.extensions.has(khr::pipeline_executable_properties::NAME);
    }

    /// Whether it has an extension that became part of Vulkan 1.3.
    fn has_promoted(&self, extension: &CStr) -> bool {
        let version = self.properties.api_version.min(self.instance.version);
        version >= vk::API_VERSION_1_3 || self.extensions.has(extension)
    }

    fn capabilities(&self) -> Capabilities {
        let mut caps = Capabilities::default();
        let mut features = vk::PhysicalDeviceFeatures2::default()
            .push_next(&mut caps.features_1_1)
            .push_next(&mut caps.features_1_2);
        let mut properties = vk::PhysicalDeviceProperties2::default()
            .push_next(&mut caps.core_1_1)
            .push_next(&mut caps.core_1_2);
        if self.has_promoted(ext::subgroup_size_control::NAME) {
            features = features.push_next(&mut caps.size_features);
            properties = properties.push_next(&mut caps.sizes);
        }
        if self.has_promoted(khr::shader_integer_dot_product::NAME) {
            features = features.push_next(&mut caps.dot_features);
            properties = properties.push_next(&mut caps.dot);
        }
        if self.extensions.has(khr::cooperative_matrix::NAME) {
            features = features.push_next(&mut caps.matrix_features);
            properties = properties.push_next(&mut caps.matrix);
        }
        if self.has_promoted(khr::maintenance4::NAME) {
            properties = properties.push_next(&mut caps.buffers);
        }
        if self.extensions.has(nv::shader_sm_builtins::NAME) {
            properties = properties.push_next(&mut caps.nvidia);
        }
        if self.extensions.has(amd::shader_core_properties::NAME) {
            properties = properties.push_next(&mut caps.amd);
        }
        if self.extensions.has(ext::pci_bus_info::NAME) {
            properties = properties.push_next(&mut caps.pci);
        }
        // SAFETY: the chains hold only structures that the device knows. Their links dangle once
        // `caps` moves, and are never followed again.
        unsafe {
            self.instance.raw.get_physical_device_features2(self.raw, &mut features);
            self.instance.raw.get_physical_device_properties2(self.raw, &mut properties);
        }
        caps
    }

    fn reported(&self, caps: &Capabilities) -> Reported {
        let mixed_dot = caps.dot.integer_dot_product4x8_bit_packed_mixed_signedness_accelerated;
        Reported {
            kind: self.kind,
            maker: Maker::of(self.properties.vendor_id, self.driver_id),
            driver: self.driver_id,
            subgroup_sizes: caps.sizes.min_subgroup_size..=caps.sizes.max_subgroup_size,
            default_subgroup_size: caps.core_1_1.subgroup_size,
            can_require_subgroup_size: self.can_require_subgroup_size,
            has_mixed_dot: all(&[mixed_dot]),
            simd_registers: caps.amd.vgprs_per_simd,
            matrix_shapes: self.matrix_shapes(caps),
        }
    }

    fn read_limits(&self, caps: &Capabilities) -> Limits {
        let reported = self.reported(caps);
        let core = &self.properties.limits;
        let max_buffer_bytes = choice::max_buffer_bytes(
            caps.core_1_1.max_memory_allocation_size,
            Some(caps.buffers.max_buffer_size).filter(|&bytes| bytes > 0),
        );
        let subgroup_size = reported.subgroup_size().filter(|&size| self.has_subgroups(caps, size));
        let in_subgroups = subgroup_size.map_or(u32::MAX, |size| self.max_threads(caps, size));
        let f16 = all(&[
            caps.features_1_2.shader_float16,
            caps.features_1_1.storage_buffer16_bit_access,
            caps.features_1_1.uniform_and_storage_buffer16_bit_access,
        ]);
        let is_dot_fast = self.kind == DeviceKind::Software
            || all(&[caps.dot.integer_dot_product4x8_bit_packed_signed_accelerated]);
        let amd = &caps.amd;
        let amd = amd.shader_engine_count
            * amd.shader_arrays_per_engine_count
            * amd.compute_units_per_shader_array;
        let cores = match (caps.nvidia.shader_sm_count, amd) {
            (0, 0) => Cores::Unknown,
            (0, count) => Cores::Amd(count),
            (count, _) => Cores::Nvidia(count),
        };
        let is_nvidia = matches!(cores, Cores::Nvidia(_));
        let matrices = reported.matrices().filter(|_| f16 && subgroup_size.is_some());
        let (compute_units, flops_per_second, bytes_per_second) = choice::speed(self.kind, cores);
        let memory = choice::device_memory(self.kind, &self.memory_types);
        Limits {
            max_binding_bytes: max_buffer_bytes.min(core.max_storage_buffer_range.into()) & !255,
            max_buffer_bytes,
            max_bindings: (core.max_per_stage_descriptor_storage_buffers)
                .min(core.max_descriptor_set_storage_buffers)
                .min(core.max_per_stage_resources),
            max_workgroups: core.max_compute_work_group_count.into_iter().fold(u32::MAX, u32::min),
            max_workgroup_size: (core.max_compute_work_group_invocations)
                .min(core.max_compute_work_group_size[0])
                .min(in_subgroups),
            max_shared_bytes: core.max_compute_shared_memory_size,
            memory_bytes: memory.iter().map(|memory| memory.heap_bytes).sum(),
            binding_alignment: core.min_storage_buffer_offset_alignment.max(16) as u32,
            subgroup_size,
            int_reductions: reported.has_int_reductions(),
            f16,
            int_dot: all(&[caps.dot_features.shader_integer_dot_product]) && is_dot_fast,
            coopmat: matrices.map(|(side, _)| side),
            is_software: self.kind == DeviceKind::Software,
            matrix_block: matrices.and_then(|(_, block)| block),
            known_matrix_layout: is_nvidia
                && (matrices, subgroup_size) == (Some((16, None)), Some(32)),
            device_fences: reported.has_device_fences(),
            core: reported.core(),
            compute_units,
            flops_per_second,
            bytes_per_second,
        }
    }

    fn has_subgroups(&self, caps: &Capabilities, size: u32) -> bool {
        use vk::SubgroupFeatureFlags as Ops;
        let Capabilities { size_features: features, core_1_1: core, .. } = caps;
        let ops = Ops::BASIC
            | Ops::VOTE
            | Ops::ARITHMETIC
            | Ops::BALLOT
            | Ops::SHUFFLE
            | Ops::SHUFFLE_RELATIVE;
        all(&[features.subgroup_size_control, features.compute_full_subgroups])
            && core.subgroup_supported_stages.contains(vk::ShaderStageFlags::COMPUTE)
            && core.subgroup_supported_operations.contains(ops)
            && self.max_threads(caps, size) >= Limits::default().max_workgroup_size
    }

    /// The limit on a workgroup's subgroups holds only for pipelines that require their size.
    fn max_threads(&self, caps: &Capabilities, subgroup_size: u32) -> u32 {
        match self.can_require_subgroup_size {
            true => subgroup_size.saturating_mul(caps.sizes.max_compute_workgroup_subgroups),
            false => u32::MAX,
        }
    }

    fn matrix_shapes(&self, caps: &Capabilities) -> Vec<Shape> {
        use vk::ComponentTypeKHR as Type;
        let stages = caps.matrix.cooperative_matrix_supported_stages;
        let has_features = all(&[
            caps.matrix_features.cooperative_matrix,
            caps.features_1_2.vulkan_memory_model,
            caps.features_1_2.vulkan_memory_model_device_scope,
        ]);
        if !has_features || !stages.contains(vk::ShaderStageFlags::COMPUTE) {
            return Vec::new();
        }
        let extension =
            khr::cooperative_matrix::Instance::new(&self.instance.entry, &self.instance.raw);
        // SAFETY: the device has the extension, or its feature would be off.
        let shapes =
            unsafe { extension.get_physical_device_cooperative_matrix_properties(self.raw) };
        let suits = |shape: &&vk::CooperativeMatrixPropertiesKHR| {
            [shape.a_type, shape.b_type] == [Type::FLOAT16; 2]
                && [shape.c_type, shape.result_type] == [Type::FLOAT32; 2]
                && shape.scope == vk::ScopeKHR::SUBGROUP
        };
        shapes.iter().flatten().filter(suits).map(|it| [it.m_size, it.n_size, it.k_size]).collect()
    }

    /// The purposes of the layers and debuggers that are attached.
    pub(super) fn tools(&self) -> vk::ToolPurposeFlags {
        if !self.extensions.has(ext::tooling_info::NAME) {
            return vk::ToolPurposeFlags::empty();
        }
        let extension = ext::tooling_info::Instance::new(&self.instance.entry, &self.instance.raw);
        // SAFETY: the device has the extension.
        let tools = unsafe { extension.get_physical_device_tool_properties(self.raw) };
        tools.iter().flatten().fold(vk::ToolPurposeFlags::empty(), |all, tool| all | tool.purposes)
    }

    /// How much more of a heap this process may use, if the driver says.
    pub(super) fn heap_headroom(&self, heap: usize) -> Option<u64> {
        self.extensions.has(ext::memory_budget::NAME).then(|| {
            let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
            let mut memory = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
            // SAFETY: the device has the extension.
            unsafe {
                self.instance.raw.get_physical_device_memory_properties2(self.raw, &mut memory)
            };
            budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap])
        })
    }

    /// Opens the device with what its limits promise, and no more: robust access costs speed.
    pub(super) fn create_device(&self) -> Result<ash::Device> {
        let Limits { f16, int_dot, .. } = self.limits;
        let (subgroups, matrices) =
            (self.limits.subgroup_size.is_some(), self.limits.coopmat.is_some());
        let wanted = [
            (khr::portability_subset::NAME, true),
            (ext::memory_budget::NAME, true),
            (ext::pipeline_robustness::NAME, self.waives_bounds_checks),
            (ext::subgroup_size_control::NAME, subgroups),
            (khr::shader_integer_dot_product::NAME, int_dot),
            (khr::cooperative_matrix::NAME, matrices),
            (khr::pipeline_executable_properties::NAME, self.captures_statistics),
        ];
        let enabled =
            wanted.iter().filter(|(name, is_wanted)| *is_wanted && self.extensions.has(name));
        let names: Vec<_> = enabled.map(|(name, _)| name.as_ptr()).collect();
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(self.queue_family)
            .queue_priorities(&[1.0])];
        let mut core_1_1 = vk::PhysicalDeviceVulkan11Features::default()
            .storage_buffer16_bit_access(f16)
            .uniform_and_storage_buffer16_bit_access(f16);
        let mut core_1_2 = vk::PhysicalDeviceVulkan12Features::default()
            .timeline_semaphore(true)
            .shader_float16(f16)
            .vulkan_memory_model(matrices)
            .vulkan_memory_model_device_scope(matrices);
        let mut sizes = vk::PhysicalDeviceSubgroupSizeControlFeatures::default()
            .subgroup_size_control(true)
            .compute_full_subgroups(true);
        let mut dot = vk::PhysicalDeviceShaderIntegerDotProductFeatures::default()
            .shader_integer_dot_product(true);
        let mut matrix =
            vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
        let mut statistics = vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default()
            .pipeline_executable_info(true);
        let mut info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(&names)
            .push_next(&mut core_1_1)
            .push_next(&mut core_1_2);
        let mut robustness =
            vk::PhysicalDevicePipelineRobustnessFeaturesEXT::default().pipeline_robustness(true);
        if self.waives_bounds_checks {
            info = info.push_next(&mut robustness);
        }
        if subgroups {
            info = info.push_next(&mut sizes);
        }
        if int_dot {
            info = info.push_next(&mut dot);
        }
        if matrices {
            info = info.push_next(&mut matrix);
        }
        if self.captures_statistics {
            info = info.push_next(&mut statistics);
        }
        // SAFETY: `info` asks only for what the device reported.
        self.instance.call(&format!("open {}", self.name), || unsafe {
            self.instance.raw.create_device(self.raw, &info, None)
        })
    }
}
