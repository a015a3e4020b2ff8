//! WGSL to SPIR-V, through naga and a finishing pass.
//!
//! Kernels are written in a dialect that adds what naga lacks:
//!
//! | In WGSL | In SPIR-V |
//! |---|---|
//! | a line `override NAME: u32;` (or `i32`, `f32`, `bool`) | a specialization constant |
//! | `@varying` before that, but for a `bool` | the same, or in a shared pipeline a push constant |
//! | `@pushed` before that | always a push constant, for a size that grows while a program is in use |
//! | `@unroll` before a loop | the `Unroll` loop control |
//! | `@precise` at the start of a function's body | no reordering or fusing, there and in its callees |
//! | several `var<storage>` with one binding | views of one buffer |
//! | `@read_only var table = CONSTANT;` in a function | a table that all invocations share |
//! | `@intrinsic fn name(...) -> T;` | an instruction for each call: see `intrinsics` |
//! | `@uses` and `@requires` | nothing: see `interface` |
//! | `const SHARED_BYTES` | nothing: it is the bound that lowering assumed for shared memory |
//!
//! Builds with debug assertions check the last two rows for every module that they compile.
//!
//! Nothing is checked at run time: not indices, divisors or loop counts. Shared memory starts
//! undefined. A module with a user's WGSL in it is the exception to both, and is `@precise`
//! throughout: see `user_kernel`.

mod dialect;
mod finish;
mod interface;
mod intrinsics;
mod layouts;
mod matrix_blocks;
mod precise;
mod push_constants;
mod software;
#[cfg(test)]
mod tests;
mod tokens;
mod user_kernel;
mod words;

use naga::back::spv;
use naga::valid::{Capabilities, ValidationFlags, Validator};
use spirv::Capability;

use crate::error::{Error, Result};
use crate::limits::Limits;
use dialect::Plain;
pub(crate) use dialect::{Override, Pushed};
pub(crate) use push_constants::{GROUP_WORDS, MAX_PUSHED};
pub(crate) use user_kernel::{USER_PREFIX, UserKernel};
use words::Spirv;

/// The name of every module's entry point.
pub(crate) const ENTRY_POINT: &std::ffi::CStr = c"main";

/// A kernel's complete source. Its entry point is `main`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Module {
    /// The kernel's file within `kernels/`, without its ending.
    pub name: &'static str,
    pub source: String,
    pub user_kernel: Option<UserKernel>,
    /// As [`Limits::matrix_block`].
    pub matrix_block: Option<[u32; 3]>,
}

/// A module with values for its specialization constants.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pipeline {
    /// An index into the plan's modules.
    pub module: usize,
    /// The bits of every `override` that the module declares, by name.
    pub constants: Vec<(String, u32)>,
    /// If set, subgroups must be full and of this size.
    pub subgroup_size: Option<u32>,
    /// The number of storage buffers, which are bindings `0..bindings` of set 0.
    pub bindings: u32,
}

/// A module as SPIR-V 1.5, with what it needs of a device.
#[derive(Clone, Debug)]
pub(crate) struct Compiled {
    pub name: &'static str,
    pub spirv: Vec<u32>,
    /// The `override`s that are used. Each one's position is its `SpecId`.
    pub constants: Vec<Override>,
    pub workgroup_size: [u32; 3],
    pub shared_bytes: u32,
    /// One more than the highest binding that is used.
    pub bindings: u32,
    pub has_user_kernel: bool,
    capabilities: Vec<Capability>,
}

pub(crate) fn compile(module: &Module) -> Result<Compiled> {
    translate(module).map_err(|message| Error::Shader { kernel: module.name.to_owned(), message })
}

fn translate(module: &Module) -> Result<Compiled, String> {
    // A user's kernel comes first, where its lines keep their numbers.
    let user_part = module.user_kernel.as_ref().map(|it| it.admit(module.name)).transpose()?;
    let joined = user_part.map(|user_part| format!("{user_part}\n{}", module.source));
    let source = Plain::new(joined.as_deref().unwrap_or(&module.source))?;
    let (text, path) = (&source.wgsl, module.name);
    let (ir, shared_bytes) = parse(&source, path, cfg!(debug_assertions))?;
    let waived = ValidationFlags::BINDINGS | ValidationFlags::CONTROL_FLOW_UNIFORMITY;
    let info = Validator::new(ValidationFlags::all() - waived, Capabilities::all())
        .validate(&ir)
        .map_err(|error| error.emit_to_string_with_path(text, path))?;
    let workgroup_size = match &ir.entry_points[..] {
        [entry] if entry.name.as_bytes() == ENTRY_POINT.to_bytes() => entry.workgroup_size,
        _ => return Err(format!("the one entry point must be {ENTRY_POINT:?}")),
    };

    let mut options = spv::Options {
        lang_version: (1, 5),
        // The finishing pass finds things by their names.
        flags: spv::WriterFlags::DEBUG,
        bounds_check_policies: naga::proc::BoundsCheckPolicies::default(),
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        use_storage_input_output_16: false,
        ..Default::default()
    };
    if module.user_kernel.is_some() {
        // Its buffers are behind accessors that check for themselves.
        options.bounds_check_policies.index = naga::proc::BoundsCheckPolicy::Restrict;
        options.zero_initialize_workgroup_memory = spv::ZeroInitializeWorkgroupMemoryMode::Polyfill;
        (options.force_loop_bounding, options.emit_int_div_checks) = (true, true);
    }
    let words = spv::write_vec(&ir, &info, &options, None).map_err(|error| error.to_string())?;
    let mut spirv = Spirv::parse(&words)?;
    let constants = finish::finish(&mut spirv, &source, &ir, module.user_kernel.is_some())?;
    if let Some(block) = module.matrix_block {
        matrix_blocks::compose(&mut spirv, block)?;
    }

    let bindings = ir.global_variables.iter().filter_map(|(_, variable)| variable.binding);
    Ok(Compiled {
        name: module.name,
        constants,
        workgroup_size,
        shared_bytes,
        bindings: bindings.map(|resource| resource.binding + 1).max().unwrap_or(0),
        has_user_kernel: module.user_kernel.is_some(),
        capabilities: spirv.capabilities(),
        spirv: spirv.to_words(),
    })
}

/// All that the entry point uses, and its bytes of shared memory.
fn parse(
    source: &Plain<'_>,
    path: &str,
    checks_declarations: bool,
) -> Result<(naga::Module, u32), String> {
    let probes = if checks_declarations { source.interface.probes() } else { String::new() };
    let text = source.wgsl.clone() + &probes;
    let mut ir = naga::front::wgsl::parse_str(&text)
        .map_err(|error| error.emit_to_string_with_path(&text, path))?;
    let mut assumed = None;
    if checks_declarations {
        source.interface.check(&ir)?;
        let mut constants = ir.constants.iter().map(|(_, constant)| constant);
        let bound = constants.find(|constant| constant.name.as_deref() == Some("SHARED_BYTES"));
        assumed = bound.map(|bound| ir.global_expressions[bound.init].clone());
    }
    naga::compact::compact(&mut ir, naga::compact::KeepUnused::No);
    match (shared_bytes(&ir)?, assumed) {
        (bytes, Some(naga::Expression::Literal(naga::Literal::U32(bound)))) if bytes > bound => {
            Err(format!("it takes {bytes} bytes of shared memory, but lowering assumed {bound}"))
        }
        (bytes, _) => Ok((ir, bytes)),
    }
}

fn shared_bytes(ir: &naga::Module) -> Result<u32, String> {
    let mut layouter = naga::proc::Layouter::default();
    layouter.update(ir.to_ctx()).map_err(|error| error.to_string())?;
    let variables = ir.global_variables.iter().map(|(_, variable)| variable);
    let shared = variables.filter(|variable| variable.space == naga::AddressSpace::WorkGroup);
    let layouts = shared.map(|variable| layouter[variable.ty]);
    Ok(layouts.fold(0, |end, layout| layout.alignment.round_up(end).saturating_add(layout.size)))
}

impl Compiled {
    /// The same kernel for a device that can be asked to preserve Inf, NaN and signed zeros.
    pub fn with_special_values(self) -> Result<Self> {
        let mut spirv = Spirv::parse(&self.spirv).map_err(Error::Internal)?;
        precise::preserve_special_values(&mut spirv);
        Ok(Self { spirv: spirv.to_words(), ..self })
    }

    /// The same kernel in the form that suits a software driver.
    pub fn for_software(self) -> Result<Self> {
        let mut spirv = Spirv::parse(&self.spirv).map_err(Error::Internal)?;
        software::keep_nan_in_exponentials(&mut spirv);
        software::keep_loops_rolled(&mut spirv);
        software::spare_subgroups_from_waiting(&mut spirv);
        Ok(Self { spirv: spirv.to_words(), ..self })
    }

    /// The code of a pipeline that reads the constants with these `SpecId`s from push constants.
    pub fn with_push_constants(&self, spec_ids: &[u32]) -> Result<Vec<u32>> {
        let mut spirv = Spirv::parse(&self.spirv).map_err(Error::Internal)?;
        push_constants::push(&mut spirv, spec_ids)
            .map_err(|message| Error::Shader { kernel: self.name.to_owned(), message })?;
        Ok(spirv.to_words())
    }

    /// The values of `self.constants` in a pipeline, provided that a device with these limits can
    /// run it. Some drivers crash on one that they cannot.
    pub fn specialize(&self, pipeline: &Pipeline, limits: &Limits) -> Result<Vec<u32>> {
        let value = |Override { name, .. }: &Override| {
            let given = pipeline.constants.iter().find(|(given, _)| given == name);
            given.map(|(_, bits)| *bits).ok_or_else(|| format!("`override {name}` has no value"))
        };
        self.check(pipeline, limits)
            .and_then(|()| self.constants.iter().map(value).collect())
            .map_err(|message| Error::Shader { kernel: self.name.to_owned(), message })
    }

    fn check(&self, pipeline: &Pipeline, limits: &Limits) -> Result<(), String> {
        let invocations = self.workgroup_size.into_iter().fold(1, u32::saturating_mul);
        for (what, needed, limit) in [
            ("bytes of shared memory", self.shared_bytes, limits.max_shared_bytes),
            ("invocations in a workgroup", invocations, limits.max_workgroup_size),
            ("bindings", pipeline.bindings, limits.max_bindings),
            ("bindings", self.bindings, pipeline.bindings),
        ] {
            if needed > limit {
                return Err(format!("it needs {needed} {what}, but has {limit}"));
            }
        }
        for capability in &self.capabilities {
            let is_offered = match capability {
                Capability::Shader => true,
                Capability::GroupNonUniform
                | Capability::GroupNonUniformVote
                | Capability::GroupNonUniformArithmetic
                | Capability::GroupNonUniformBallot
                | Capability::GroupNonUniformShuffle
                | Capability::GroupNonUniformShuffleRelative => limits.subgroup_size.is_some(),
                Capability::Float16
                | Capability::StorageBuffer16BitAccess
                | Capability::UniformAndStorageBuffer16BitAccess => limits.f16,
                Capability::DotProduct | Capability::DotProductInput4x8BitPacked => limits.int_dot,
                Capability::CooperativeMatrixKHR
                | Capability::VulkanMemoryModel
                | Capability::VulkanMemoryModelDeviceScope => limits.coopmat.is_some(),
                _ => false,
            };
            if !is_offered {
                return Err(format!("it needs {capability:?}, which the limits do not offer"));
            }
        }
        match pipeline.subgroup_size {
            Some(size) if limits.subgroup_size != Some(size) => {
                Err(format!("it needs subgroups of {size}, which the limits do not offer"))
            }
            Some(size) if !self.workgroup_size[0].is_multiple_of(size) => Err(format!(
                "workgroups of {:?} are not whole subgroups of {size}",
                self.workgroup_size
            )),
            _ => Ok(()),
        }
    }
}
