//! Assembles a kernel from the files in `kernels/` and a few generated lines.
//!
//! Sizes of arrays and workgroups are `const`s in the text, so each choice of them is a module.
//! Everything else about a problem is an `override`. One that is `@varying` can share its pipeline.

use super::recipe::{File, Recipe, wgsl};
use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::ops::Range;

use super::launch::{Access, Cost, Launch, Tunable};
use super::lowerer::Lowerer;
use super::occupancy::prefetches;
use super::variant::may_share_pipelines;
use crate::compiler::fused::Node;
use crate::compiler::shader::{Module, Pipeline, UserKernel};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::ir::{Operand, Role};
use crate::graph::prim::Op;
use crate::limits::Limits;

/// Appends formatted WGSL to a kernel.
macro_rules! splice {
    ($kernel:expr, $($text:tt)+) => {
        $kernel.append(format_args!($($text)+))
    };
}
pub(super) use splice;

/// A value of a specialization constant.
pub(super) trait Constant {
    fn bits(self) -> u32;
}

impl Constant for u32 {
    fn bits(self) -> u32 {
        self
    }
}

impl Constant for usize {
    /// Operands have fewer than 2^31 elements by the time that they reach a kernel.
    fn bits(self) -> u32 {
        self as u32
    }
}

impl Constant for f32 {
    fn bits(self) -> u32 {
        self.to_bits()
    }
}

impl Constant for bool {
    fn bits(self) -> u32 {
        self.into()
    }
}

/// How a team of threads combines a value.
#[derive(Clone, Copy)]
pub(super) enum Combine {
    Sum,
    Min,
    Max,
    /// Of flags, which are 0 or 1.
    Any,
    /// Of pairs: the one with the largest `x`, and among those the least `y`.
    ArgMax,
}

pub(super) struct Kernel<'a> {
    pub lowerer: &'a Lowerer<'a>,
    pub draft: Draft,
    /// Whether rows are read element by element, so that the code is the same for every alignment.
    pub reads_singly: bool,
    /// Whether inputs are declared as writable, so that no driver moves a load across a barrier.
    pub pins_loads: bool,
}

/// A kernel that is ready to launch.
pub(super) struct Draft {
    name: &'static str,
    recipe: Recipe,
    constants: Vec<(String, u32)>,
    pub accesses: Vec<Access>,
    shared_bytes: Option<u32>,
    /// The quantized types that are read, with the shared memory that was set aside for each.
    pub decoders: Vec<(DType, u32)>,
    groups: usize,
    cost: Cost,
    tunable: Option<Tunable>,
}

/// The subgroup size that kernels see: 1 on the baseline.
pub(super) fn subgroup_size(limits: &Limits) -> u32 {
    limits.subgroup_size.unwrap_or(1)
}

/// The largest power of two of threads, up to `wanted`, that a workgroup can have.
pub(super) fn threads_up_to(wanted: u32, limits: &Limits) -> u32 {
    (1 << wanted.min(limits.max_workgroup_size).ilog2()).max(subgroup_size(limits))
}

impl<'a> Kernel<'a> {
    /// `file` defines `run`, or is the part that gives the kernel its name.
    pub fn new(lowerer: &'a Lowerer<'a>, file: File, threads: u32) -> Self {
        let may_share = may_share_pipelines(lowerer.options);
        let draft = Draft {
            name: file.path,
            recipe: Recipe {
                generated: String::with_capacity(4096),
                may_share,
                ..Recipe::default()
            },
            constants: Vec::new(),
            accesses: Vec::new(),
            shared_bytes: None,
            decoders: Vec::new(),
            groups: 0,
            cost: Cost::default(),
            tunable: None,
        };
        let mut kernel = Self { lowerer, draft, reads_singly: false, pins_loads: false };
        kernel.include(file).include(wgsl!("common/entry")).include(wgsl!("common/math"));
        kernel.include(match lowerer.limits.subgroup_size {
            Some(_) => wgsl!("common/with_subgroups"),
            None => wgsl!("common/without_subgroups"),
        });
        kernel.size("THREADS", threads).size("SUBGROUP", subgroup_size(lowerer.limits));
        splice!(kernel, "const SAVES_REGISTERS = {};", lowerer.limits.core.is_some());
        splice!(kernel, "const PREFETCHES = {};", prefetches(lowerer.limits));
        kernel
    }

    pub fn append(&mut self, text: std::fmt::Arguments<'_>) {
        // Writing to a string cannot fail.
        let _ = writeln!(self.draft.recipe.generated, "{text}");
    }

    pub fn include(&mut self, file: File) -> &mut Self {
        self.instantiate(file, "")
    }

    /// Includes a template, with `name` for its `SELF`.
    pub fn instantiate(&mut self, file: File, name: &str) -> &mut Self {
        let files = &mut self.draft.recipe.files;
        if !files.iter().any(|(known, known_name)| *known == file && known_name == name) {
            files.push((file, name.to_owned()));
        }
        self
    }

    /// Has every workgroup call a function before `run`. Returns whether that is new.
    pub fn prepare_with(&mut self, function: String) -> bool {
        self.draft.recipe.preparations.insert(function)
    }

    /// Declares a `const`.
    pub fn size(&mut self, name: &str, value: impl Constant) -> &mut Self {
        splice!(self, "const {name} = {}u;", value.bits());
        self
    }

    /// Sets an `override` that a file declares.
    pub fn set(&mut self, name: impl Into<String>, value: impl Constant) -> &mut Self {
        self.draft.constants.push((name.into(), value.bits()));
        self
    }

    /// Declares a `@varying override` and sets it. Returns its name.
    pub fn declare(&mut self, name: impl Display, ty: &str, value: impl Constant) -> String {
        let name = name.to_string();
        splice!(self, "@varying override {name}: {ty};");
        self.set(&name, value);
        name
    }

    /// Adds a user's WGSL. The kernel then has the name of the user's op.
    pub fn add_user_kernel(&mut self, name: &'static str, user_kernel: UserKernel) {
        self.draft.name = name;
        self.draft.recipe.user_kernel = Some((name, user_kernel));
    }

    /// Includes `common/matrices.wgsl`, with `SIDE` and the types of the matrices.
    pub fn use_coopmat(&mut self, side: u32) {
        self.draft.recipe.uses_coopmat = true;
        self.include(wgsl!("common/matrices")).size("SIDE", side);
        for (name, parameters) in [
            ("Left", "f16, A"),
            ("Right", "f16, B"),
            ("Sums", "f32, C"),
            ("LeftBits", "f32, A"),
            ("RightBits", "f32, B"),
        ] {
            splice!(self, "alias {name} = coop_mat{side}x{side}<{parameters}>;");
        }
    }

    /// Includes `common/arrivals.wgsl`, and binds the `parts` that it guards at `PARTS_BINDING`.
    pub fn count_arrivals(&mut self, parts: &Operand, arrivals: &Operand) -> &mut Self {
        debug_assert!(self.lowerer.limits.device_fences, "arrivals need `Limits::device_fences`");
        self.include(wgsl!("common/arrivals"));
        self.bind_scratch("PARTS_BINDING", parts).bind_scratch("ARRIVALS_BINDING", arrivals)
    }

    /// States the shared memory by which the variant was chosen, for `shader` to check against the
    /// module. The decoders' share of the device's comes on top.
    pub fn assume_shared_bytes(&mut self, bytes: u32) -> &mut Self {
        self.draft.shared_bytes = Some(bytes);
        self
    }

    /// Defines `name(value)`, which combines a `ty` across each run of `size` threads. If that is
    /// more than a subgroup, the whole workgroup must call it.
    pub fn team(&mut self, name: &str, size: u32, combine: Combine, ty: &str) -> &mut Self {
        let subgroup = subgroup_size(self.lowerer.limits);
        let is_trusted = ty.contains("f32") || self.lowerer.limits.int_reductions;
        let (pair, whole) = match combine {
            Combine::Sum => ("a + b", is_trusted.then_some("subgroupAdd(value)")),
            Combine::Min => ("min(a, b)", is_trusted.then_some("subgroupMin(value)")),
            Combine::Max => ("max(a, b)", is_trusted.then_some("subgroupMax(value)")),
            Combine::Any => ("a | b", Some("u32(subgroupAny(value != 0u))")),
            Combine::ArgMax => ("select(a, b, (b.x > a.x) | ((b.x == a.x) & (b.y < a.y)))", None),
        };
        splice!(self, "const {name}_SIZE = {size}u; alias {name}_Value = {ty};");
        splice!(self, "fn {name}_combine(a: {ty}, b: {ty}) -> {ty} {{ return {pair}; }}");
        let signature = format_args!("(value: {ty}) -> {ty}");
        if size.min(subgroup) == 1 {
            splice!(self, "fn {name}_in_subgroup{signature} {{ return value; }}");
        } else if let Some(whole) = whole.filter(|_| size >= subgroup) {
            splice!(self, "fn {name}_in_subgroup{signature} {{ return {whole}; }}");
        } else {
            self.instantiate(wgsl!("common/team_shuffle"), name);
        }
        if size > subgroup {
            let other = if subgroup == 1 { "value" } else { "subgroupShuffleXor(value, mask)" };
            splice!(
                self,
                "fn {name}_shuffle(value: {ty}, mask: u32) -> {ty} {{ return {other}; }}"
            );
            return self.instantiate(wgsl!("common/team_shared"), name);
        }
        splice!(self, "fn {name}{signature} {{ return {name}_in_subgroup(value); }}");
        self
    }

    pub fn tunable(&mut self, tunable: Tunable) {
        self.draft.tunable = Some(tunable);
    }

    /// Ends a kernel that touches each operand at most once for each element of its work, as a
    /// lookup or a write by index touches only a part of its table.
    pub fn finish_streaming(self, node: &Node, groups: usize, flops: f64) -> Draft {
        let input = node.input(Role::X).filter(|_| !node.op.is(&Op::Gather));
        let elements =
            node.output().shape.elements().max(input.map_or(0, |x| x.shape().elements()));
        // Views of one value may show the same bytes.
        let mut moved = BTreeMap::<_, (u64, Range<u64>)>::new();
        for Access { value, bytes, writes } in &self.draft.accesses {
            let (sum, span) = moved.entry((*value, *writes)).or_insert((0, bytes.clone()));
            *sum += (bytes.end - bytes.start).min(4 * elements as u64);
            *span = span.start.min(bytes.start)..span.end.max(bytes.end);
        }
        let bytes = moved.values().map(|(sum, span)| (span.end - span.start).min(*sum));
        let bytes = bytes.sum::<u64>() as f64;
        self.finish(groups, Cost { flops, bytes })
    }

    pub fn finish(self, groups: usize, cost: Cost) -> Draft {
        Draft { groups, cost, ..self.draft }
    }
}

impl Lowerer<'_> {
    pub(super) fn launch(&mut self, node: &Node, draft: Draft) -> Result<()> {
        let Draft {
            name,
            mut recipe,
            constants,
            accesses,
            shared_bytes,
            decoders,
            groups,
            cost,
            tunable,
        } = draft;
        if let Some(bytes) = shared_bytes {
            let bytes = bytes + decoders.iter().map(|(_, bytes)| bytes).sum::<u32>();
            let _ = writeln!(recipe.generated, "const SHARED_BYTES = {bytes}u;");
        }
        let label = label(name, node);
        let too_large = |what: &str| Error::Unsupported(format!("{label}: {what}"));
        let groups = u32::try_from(groups).map_err(|_| too_large("too many workgroups"))?;
        if accesses.len() > self.limits.max_bindings as usize {
            return Err(too_large("it needs more bindings than the device has"));
        }

        let modules = &mut self.lowered.modules;
        let module = *self.modules.entry(recipe).or_insert_with_key(|recipe| {
            let user_kernel = recipe.user_kernel.clone().map(|(_, user_kernel)| user_kernel);
            let matrix_block = self.limits.matrix_block;
            modules.push(Module { name, source: recipe.text(), user_kernel, matrix_block });
            modules.len() - 1
        });
        let pipelines = &mut self.lowered.pipelines;
        let values = constants.iter().map(|(_, bits)| *bits).collect();
        let pipeline = *self.pipelines.entry((module, values)).or_insert_with(|| {
            let (subgroup_size, bindings) = (self.limits.subgroup_size, accesses.len() as u32);
            pipelines.push(Pipeline { module, constants, subgroup_size, bindings });
            pipelines.len() - 1
        });
        self.lowered.launches.push(Launch {
            label: label.into(),
            fusions: Default::default(),
            pipeline,
            accesses,
            groups,
            cost,
            tunable,
        });
        Ok(())
    }
}

fn label(kernel: &str, node: &Node) -> String {
    let mut label = format!("{kernel} {}", node.output().shape);
    if let Some(weight) = node.input(Role::Weight) {
        let count = if node.has(Role::SecondWeight) { "two " } else { "" };
        let _ = write!(label, " by {count}{}", weight.describe());
    }
    if let Some(prologue) = &node.op.prologue {
        let _ = write!(label, " of {prologue}");
    }
    let functions = node.op.epilogue.to_string();
    if !functions.is_empty() {
        let _ = write!(label, " {functions}");
    }
    let _ = write!(label, " at {}", node.location);
    label
}
