//! Builds each pipeline once per device, and several at a time.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use ash::vk;
use rayon::prelude::*;

use super::cache::Cache;
use super::context::{Context, Owned};
use super::disk_cache::DiskCache;
use super::sharing::{Families, Request, Variant};
use super::statistics::{self, Statistics};
use crate::compiler::plan::Plan;
use crate::compiler::shader::{self, Compiled, ENTRY_POINT, GROUP_WORDS, Module};
use crate::error::{Error, Result};
use crate::limits::Limits;

/// The driver's cache never forgets a pipeline, so those after this many bypass it.
const MAX_CACHED_PIPELINES: usize = 4096;

pub(crate) struct Pipelines {
    context: Arc<Context>,
    disk_cache: DiskCache,
    kernels: Cache<Module, Kernel>,
    /// By SPIR-V, so that modules that differ only in unused code share their pipelines.
    kernel_numbers: Cache<Vec<u32>, u64>,
    next_number: AtomicU64,
    families: Families,
    variants: Cache<Variant, Owned<vk::Pipeline>>,
    built: AtomicUsize,
    /// By the numbers of bindings and of pushed constants.
    layouts: Cache<(u32, usize), Layout>,
}

struct Kernel {
    compiled: Compiled,
    number: u64,
}

pub(super) struct Layout {
    pub pipeline: Owned<vk::PipelineLayout>,
    pub set: Owned<vk::DescriptorSetLayout>,
}

/// What runs one of a plan's pipelines.
pub(super) struct Pipeline {
    pub raw: Arc<Owned<vk::Pipeline>>,
    pub layout: Arc<Layout>,
    /// The push constants that follow the range of workgroups.
    pub pushed: Vec<u32>,
}

impl Pipelines {
    /// `folder` is where pipelines are kept between processes.
    pub fn new(context: &Arc<Context>, folder: Option<&Path>) -> Result<Self> {
        Ok(Self {
            context: context.clone(),
            disk_cache: DiskCache::open(context, folder)?,
            kernels: Cache::default(),
            kernel_numbers: Cache::default(),
            next_number: AtomicU64::default(),
            families: Families::default(),
            variants: Cache::default(),
            built: AtomicUsize::default(),
            layouts: Cache::default(),
        })
    }

    /// How many pipelines the driver has been asked for.
    pub fn built(&self) -> usize {
        self.built.load(Ordering::Relaxed)
    }

    /// Builds a plan's pipelines ahead of its program.
    pub fn prepare(&self, plan: &Plan, limits: &Limits) -> Result<()> {
        self.build(plan, limits).map(drop)
    }

    /// One for each of `plan.pipelines`.
    pub(super) fn build(&self, plan: &Plan, limits: &Limits) -> Result<Vec<Pipeline>> {
        self.context.check()?;
        let kernel = |module| self.kernels.get(module, || self.compile(module));
        let kernels: Vec<_> =
            plan.modules.par_iter().with_max_len(1).map(kernel).collect::<Result<_>>()?;
        let request = |wanted: &shader::Pipeline| {
            let Kernel { compiled, number } = &*kernels[wanted.module];
            Request::new(compiled, *number, wanted, limits)
        };
        let requests = plan.pipelines.iter().map(request).collect::<Result<Vec<_>>>()?;
        let variants = self.families.choose(plan, &requests)?;

        let build = |(request, variant): (&Request, &Variant)| {
            let pushed = request.pushed_values(variant);
            let key = (variant.bindings, pushed.len());
            let layout = self.layouts.get(&key, || Layout::new(&self.context, key))?;
            let raw =
                self.variants.get(variant, || self.create(request.compiled, variant, &layout))?;
            Ok(Pipeline { raw, layout, pushed })
        };
        let pipelines = requests.par_iter().zip(&variants).with_max_len(1).map(build).collect();
        self.context.check().and(pipelines)
    }

    /// The driver's figures for each of `plan.pipelines`.
    pub fn statistics(&self, plan: &Plan, limits: &Limits) -> Result<Vec<Statistics>> {
        let extension = self.context.statistics.as_ref().ok_or_else(|| {
            Error::Unsupported(
                "statistics need VK_KHR_pipeline_executable_properties, and \
                 `DeviceOptions::statistics` when the device is opened"
                    .to_owned(),
            )
        })?;
        let describe = |(wanted, built): (&shader::Pipeline, Pipeline)| {
            let module = &plan.modules[wanted.module];
            let Kernel { compiled, .. } = &*self.kernels.get(module, || self.compile(module))?;
            // SAFETY: with the extension, `create` has every pipeline capture its statistics.
            let figures = unsafe { statistics::figures(extension, built.raw.raw) }?;
            let threads = compiled.workgroup_size.iter().product();
            Ok(Statistics { threads, shared_bytes: compiled.shared_bytes, figures })
        };
        plan.pipelines.iter().zip(self.build(plan, limits)?).map(describe).collect()
    }

    fn compile(&self, module: &Module) -> Result<Kernel> {
        let mut compiled = shader::compile(module)?;
        if self.context.adapter.asks_for_special_values {
            compiled = compiled.with_special_values()?;
        }
        if self.context.adapter.limits.is_software {
            compiled = compiled.for_software()?;
        }
        let next = || Ok(self.next_number.fetch_add(1, Ordering::Relaxed));
        Ok(Kernel { number: *self.kernel_numbers.get(&compiled.spirv, next)?, compiled })
    }

    fn create(
        &self,
        compiled: &Compiled,
        variant: &Variant,
        layout: &Layout,
    ) -> Result<Owned<vk::Pipeline>> {
        let context = &self.context;
        let action = format!("build kernel {}", compiled.name);
        let code = compiled.with_push_constants(&variant.pushed_ids().collect::<Vec<_>>())?;
        let code = vk::ShaderModuleCreateInfo::default().code(&code);
        // SAFETY: the code is valid SPIR-V, and `specialize` found that the device can run it.
        let module = context
            .create(&action, |device| unsafe { device.create_shader_module(&code, None) })?;

        let entry = |id| vk::SpecializationMapEntry { constant_id: id, offset: 4 * id, size: 4 };
        let values: Vec<u32> = variant.constants.iter().map(|it| it.unwrap_or_default()).collect();
        // Vulkan ignores the entries of constants that have become push constants.
        let entries: Vec<_> = (0..values.len() as u32).map(entry).collect();
        let constants = vk::SpecializationInfo::default()
            .map_entries(&entries)
            .data(bytemuck::cast_slice(&values));
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module.raw)
            .name(ENTRY_POINT)
            .specialization_info(&constants);
        let mut unchecked = vk::PipelineRobustnessCreateInfoEXT::default()
            .storage_buffers(vk::PipelineRobustnessBufferBehaviorEXT::DISABLED)
            .uniform_buffers(vk::PipelineRobustnessBufferBehaviorEXT::DISABLED);
        if context.adapter.waives_bounds_checks && !compiled.has_user_kernel {
            stage = stage.push_next(&mut unchecked);
        }
        let mut required = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default();
        if let Some(size) = variant.subgroup_size {
            stage.flags = vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS;
            if context.adapter.can_require_subgroup_size {
                required.required_subgroup_size = size;
                stage = stage.push_next(&mut required);
            }
        }
        let mut info =
            vk::ComputePipelineCreateInfo::default().stage(stage).layout(layout.pipeline.raw);
        if context.statistics.is_some() {
            info.flags = vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR;
        }
        let is_cached = self.built.fetch_add(1, Ordering::Relaxed) < MAX_CACHED_PIPELINES;
        let cache = if is_cached { self.disk_cache.raw() } else { vk::PipelineCache::null() };
        let raw = context.create(&action, |device| {
            // SAFETY: as above, and a pipeline cache may be used by several threads at once.
            let created = unsafe { device.create_compute_pipelines(cache, &[info], None) };
            created.map(|pipelines| pipelines[0]).map_err(|(_, result)| result)
        })?;
        self.disk_cache.note_change();
        Ok(raw)
    }
}

impl Layout {
    fn new(context: &Arc<Context>, (bindings, pushed): (u32, usize)) -> Result<Self> {
        let stage = vk::ShaderStageFlags::COMPUTE;
        let storage = vk::DescriptorSetLayoutBinding::default()
            .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
            .descriptor_count(1)
            .stage_flags(stage);
        let bindings: Vec<_> = (0..bindings).map(|binding| storage.binding(binding)).collect();
        let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
        // SAFETY: the number of bindings is within the device's limits.
        let set = context.create("create a layout", |device| unsafe {
            device.create_descriptor_set_layout(&info, None)
        })?;
        let push_bytes = 4 * (GROUP_WORDS + pushed) as u32;
        let (sets, ranges) =
            ([set.raw], [vk::PushConstantRange::default().stage_flags(stage).size(push_bytes)]);
        let info = vk::PipelineLayoutCreateInfo::default()
            .set_layouts(&sets)
            .push_constant_ranges(&ranges);
        // SAFETY: the set layout is alive.
        let pipeline = context.create("create a layout", |device| unsafe {
            device.create_pipeline_layout(&info, None)
        })?;
        Ok(Self { pipeline, set })
    }
}
