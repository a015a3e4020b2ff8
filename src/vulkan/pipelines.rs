//! Builds each pipeline once per device, and several at a time.

use std::collections::HashMap;
use std::hash::Hash;
use std::path::Path;
use std::sync::{Arc, Mutex};

use ash::vk;
use rayon::prelude::*;

use super::choice::Kind;
use super::context::{Context, Owned};
use super::disk_cache::DiskCache;
use super::instance::lock;
use crate::error::Result;
use crate::limits::Limits;
use crate::plan::Plan;
use crate::shader::{self, Compiled, ENTRY_POINT, Module};

/// `groups.start` and `groups.end`.
const PUSH_CONSTANT_BYTES: u32 = 8;

pub(crate) struct Pipelines {
    context: Arc<Context>,
    cache: DiskCache,
    kernels: Memo<Module, Kernel>,
    /// By the number of bindings.
    layouts: Memo<u32, Layout>,
}

struct Kernel {
    compiled: Compiled,
    variants: Memo<Variant, Pipeline>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Variant {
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
        Ok(Self { context: context.clone(), cache, kernels: Memo::new(), layouts: Memo::new() })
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
            let compile = || Ok(Kernel { compiled: self.compile(module)?, variants: Memo::new() });
            let kernel = self.kernels.get(module, compile)?;
            let variant = Variant {
                constants: kernel.compiled.specialize(wanted, limits)?,
                subgroup_size: wanted.subgroup_size,
                bindings: wanted.bindings,
            };
            kernel.variants.get(&variant, || self.create(module.name, &kernel.compiled, &variant))
        };
        let pipelines = plan.pipelines.par_iter().with_max_len(1).map(build).collect();
        self.context.check().and(pipelines)
    }

    fn compile(&self, module: &Module) -> Result<Compiled> {
        let compiled = shader::compile(module)?;
        // A software driver takes ten times as long to build an unrolled kernel: up to 20 seconds.
        if self.context.adapter.kind == Kind::Software { compiled.rolled() } else { Ok(compiled) }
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

/// A map whose values are each made once. Only threads that want the same one wait for it.
struct Memo<K, V>(Mutex<HashMap<K, Arc<Slot<V>>>>);

type Slot<V> = Mutex<Option<Arc<V>>>;

impl<K: Clone + Eq + Hash, V> Memo<K, V> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    /// `make` must not use rayon: a thread that steals a task could then wait for itself.
    fn get(&self, key: &K, make: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        let known = lock(&self.0).get(key).cloned();
        let slot = known.unwrap_or_else(|| lock(&self.0).entry(key.clone()).or_default().clone());
        let mut slot = lock(&slot);
        match &*slot {
            Some(value) => Ok(value.clone()),
            None => Ok(slot.insert(Arc::new(make()?)).clone()),
        }
    }
}
