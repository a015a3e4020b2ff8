//! Builds each pipeline once per device, and several at a time.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ash::vk;
use rayon::prelude::*;

use super::choice::Kind;
use super::context::{Context, Owned};
use super::disk_cache::DiskCache;
use super::memo::Memo;
use crate::compiler::plan::Plan;
use crate::compiler::shader::{self, Compiled, ENTRY_POINT, Module};
use crate::error::Result;
use crate::limits::Limits;

/// `groups.start` and `groups.end`.
const PUSH_CONSTANT_BYTES: u32 = 8;

pub(crate) struct Pipelines {
    context: Arc<Context>,
    cache: DiskCache,
    kernels: Memo<Module, Kernel>,
    kernels_compiled: AtomicU64,
    variants: Memo<Variant, Pipeline>,
    /// By the number of bindings.
    layouts: Memo<u32, Layout>,
}

struct Kernel {
    compiled: Compiled,
    number: u64,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Variant {
    kernel: u64,
    /// By `SpecId`.
    constants: Vec<u32>,
    subgroup_size: Option<u32>,
    bindings: u32,
}

pub(super) struct Layout {
    pub pipeline: Owned<vk::PipelineLayout>,
    pub set: Owned<vk::DescriptorSetLayout>,
}

pub(super) struct Pipeline {
    pub raw: Owned<vk::Pipeline>,
    pub layout: Arc<Layout>,
}

impl Pipelines {
    /// `folder` is where pipelines are kept between processes.
    pub fn new(context: &Arc<Context>, folder: Option<&Path>) -> Result<Self> {
        let cache = DiskCache::open(context, folder)?;
        let (kernels, kernels_compiled, variants, layouts) = Default::default();
        Ok(Self { context: context.clone(), cache, kernels, kernels_compiled, variants, layouts })
    }

    /// Builds a plan's pipelines ahead of its program.
    pub fn prepare(&self, plan: &Plan, limits: &Limits) -> Result<()> {
        self.build(plan, limits).map(drop)
    }

    /// One for each of `plan.pipelines`.
    pub(super) fn build(&self, plan: &Plan, limits: &Limits) -> Result<Vec<Arc<Pipeline>>> {
        self.context.check()?;
        let build = |wanted: &shader::Pipeline| {
            let module = &plan.modules[wanted.module];
            let kernel = self.kernels.get(module, || self.compile(module))?;
            let variant = Variant {
                kernel: kernel.number,
                constants: kernel.compiled.specialize(wanted, limits)?,
                subgroup_size: wanted.subgroup_size,
                bindings: wanted.bindings,
            };
            self.variants.get(&variant, || self.create(module.name, &kernel.compiled, &variant))
        };
        let pipelines = plan.pipelines.par_iter().with_max_len(1).map(build).collect();
        self.context.check().and(pipelines)
    }

    fn compile(&self, module: &Module) -> Result<Kernel> {
        let mut compiled = shader::compile(module)?;
        if self.context.adapter.asks_for_special_values {
            compiled = compiled.with_special_values()?;
        }
        if self.context.adapter.kind == Kind::Software {
            compiled = compiled.for_software()?;
        }
        Ok(Kernel { compiled, number: self.kernels_compiled.fetch_add(1, Ordering::Relaxed) })
    }

    fn create(&self, name: &str, compiled: &Compiled, variant: &Variant) -> Result<Pipeline> {
        let context = &self.context;
        let action = format!("build kernel {name}");
        let layout =
            self.layouts.get(&variant.bindings, || Layout::new(context, variant.bindings))?;
        let code = vk::ShaderModuleCreateInfo::default().code(&compiled.spirv);
        // SAFETY: the code is valid SPIR-V, and `specialize` found that the device can run it.
        let module = context
            .create(&action, |device| unsafe { device.create_shader_module(&code, None) })?;

        let entry = |id| vk::SpecializationMapEntry { constant_id: id, offset: 4 * id, size: 4 };
        let entries: Vec<_> = (0..variant.constants.len() as u32).map(entry).collect();
        let constants = vk::SpecializationInfo::default()
            .map_entries(&entries)
            .data(bytemuck::cast_slice(&variant.constants));
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module.raw)
            .name(ENTRY_POINT)
            .specialization_info(&constants);
        let mut required = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default();
        if let Some(size) = variant.subgroup_size {
            stage.flags = vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS;
            if context.adapter.can_require_subgroup_size {
                required.required_subgroup_size = size;
                stage = stage.push_next(&mut required);
            }
        }
        let info =
            vk::ComputePipelineCreateInfo::default().stage(stage).layout(layout.pipeline.raw);
        let raw = context.create(&action, |device| {
            // SAFETY: as above, and a pipeline cache may be used by several threads at once.
            let created =
                unsafe { device.create_compute_pipelines(self.cache.raw(), &[info], None) };
            created.map(|pipelines| pipelines[0]).map_err(|(_, result)| result)
        })?;
        self.cache.note_change();
        Ok(Pipeline { raw, layout })
    }
}

impl Layout {
    fn new(context: &Arc<Context>, bindings: u32) -> Result<Self> {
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
        let (sets, ranges) = (
            [set.raw],
            [vk::PushConstantRange::default().stage_flags(stage).size(PUSH_CONSTANT_BYTES)],
        );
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
