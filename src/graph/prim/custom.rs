//! Ops that bring their own kernel.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::cut::{Cut, Cutter};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::{DType, Shape};
use crate::graph::grad::{Backward, widened};
use crate::graph::ir::{Role, ValueType};
use crate::graph::{Checked, Graph, Tensor, require};

/// The most threads in a workgroup that devices offer.
const MAX_THREADS: u32 = 1024;

/// What every kernel finds defined, or must define.
const RESERVED_NAMES: [&str; 6] =
    ["run", "emit", "emit_4", "THREADS", "workgroup_sum", "workgroup_max"];

type CpuVersion = dyn Fn(&[&[f64]], &mut [f64]) + Send + Sync;
type Gradient =
    dyn for<'g> Fn(&[Tensor<'g>], Tensor<'g>, Tensor<'g>) -> Vec<Option<Tensor<'g>>> + Send + Sync;

/// An op with a WGSL kernel of your own, for [`Graph::custom`].
///
/// The kernel defines `fn run(index: u32)`, which is called once for each element of the output.
/// It reads each input through a function of that input's name, and hands its results to `emit`.
/// Indices count elements in row-major order, whatever the type and the view. Elementwise work that
/// follows is fused into `emit`.
///
/// ```
/// use vkgraph::{CustomOp, DType, Tensor};
///
/// fn cube(x: Tensor<'_>) -> Tensor<'_> {
///     let wgsl = "fn run(index: u32) { emit(index, x(index) * x(index) * x(index)); }";
///     x.graph().custom(CustomOp::new("cube", wgsl, DType::F32, x.shape()).input("x", x))
/// }
/// ```
///
/// # What a kernel must promise
///
/// This is safe because a kernel cannot name a buffer, and every index in it is checked. To be
/// right as well, it must:
///
/// - emit each element of the output exactly once. Any other has an unspecified value;
/// - reach each barrier, `workgroup_sum` and `workgroup_max` with all threads of a workgroup;
/// - end soon. A driver gives up a device that hangs, which is [`DeviceLost`](crate::Error).
///
/// `docs/custom-kernels.md` is the guide.
#[derive(Debug)]
#[must_use]
pub struct CustomOp<'g> {
    custom: Custom,
    inputs: Vec<Tensor<'g>>,
    shape: Shape,
    complaint: Option<String>,
}

/// All of a [`CustomOp`] but its tensors. Closures cannot be compared, so it equals only itself.
pub(crate) struct Custom {
    pub name: &'static str,
    pub wgsl: String,
    /// The kernel's name for each `Role::Part`.
    pub input_names: Vec<String>,
    /// What the kernel emits, before any epilogue.
    pub dtype: DType,
    pub constants: Vec<(String, Scalar)>,
    /// `None` for one invocation for each element of the output.
    pub grid: Option<Grid>,
    pub flops: Option<f64>,
    /// Whether the kernel may use cooperative matrices, whose loads and shapes nothing checks.
    pub has_matrices: bool,
    pub cpu: Option<Box<CpuVersion>>,
    pub gradient: Option<Box<Gradient>>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Grid {
    Invocations(usize),
    Workgroups { count: usize, threads: u32 },
}

/// The value of a specialization constant: a `u32`, an `i32`, an `f32` or a `bool`.
#[derive(Clone, Copy, Debug)]
pub struct Scalar {
    pub(crate) wgsl_type: &'static str,
    pub(crate) bits: u32,
}

macro_rules! scalars {
    ($($ty:ident: $bits:expr),*) => {$(
        impl From<$ty> for Scalar {
            fn from(value: $ty) -> Self {
                Self { wgsl_type: stringify!($ty), bits: $bits(value) }
            }
        }
    )*};
}

scalars!(u32: u32::from, i32: i32::cast_unsigned, f32: f32::to_bits, bool: u32::from);

impl<'g> CustomOp<'g> {
    /// An op whose output has this shape, and is of a float type or `I32`. Errors, plans and
    /// profiles call it `name`.
    pub fn new(
        name: &'static str,
        wgsl: impl Into<String>,
        dtype: DType,
        shape: impl Into<Shape>,
    ) -> Self {
        let custom = Custom {
            name,
            wgsl: wgsl.into(),
            input_names: Vec::new(),
            dtype,
            constants: Vec::new(),
            grid: None,
            flops: None,
            has_matrices: false,
            cpu: None,
            gradient: None,
        };
        Self { custom, inputs: Vec::new(), shape: shape.into(), complaint: None }
    }

    /// Adds an input of any type and view. The kernel reads an element as `name(index)`, and four
    /// as `name_4(index)`: as `i32` if the input is `I32`, and otherwise as `f32`.
    pub fn input(mut self, name: &str, tensor: Tensor<'g>) -> Self {
        self.custom.input_names.push(name.to_owned());
        self.inputs.push(tensor);
        self
    }

    /// Declares a specialization constant. All its values share one shader module.
    pub fn constant(mut self, name: &str, value: impl Into<Scalar>) -> Self {
        self.custom.constants.push((name.to_owned(), value.into()));
        self
    }

    /// A part of the shape rule: unless it `holds`, `complaint` becomes the graph's building error.
    pub fn require(mut self, holds: bool, complaint: impl fmt::Display) -> Self {
        self.complaint = self.complaint.or_else(|| (!holds).then(|| complaint.to_string()));
        self
    }

    /// Calls `run(index)` for each index below `count`, instead of for each element of the output.
    pub fn invocations(mut self, count: usize) -> Self {
        self.custom.grid = Some(Grid::Invocations(count));
        self
    }

    /// Runs `count` workgroups of `threads`, a power of two. Every device offers 128.
    ///
    /// The kernel then defines `fn run(group: u32, thread: u32)`. It may use `THREADS`, shared
    /// memory, barriers, `workgroup_sum(f32)` and `workgroup_max(f32)`.
    pub fn workgroups(mut self, count: usize, threads: u32) -> Self {
        self.custom.grid = Some(Grid::Workgroups { count, threads });
        self
    }

    /// The operations in one run of the kernel, by which long work is cut into several submissions.
    /// The default is a few for each element of the inputs and the output.
    pub fn flops(mut self, flops: f64) -> Self {
        self.custom.flops = Some(flops);
        self
    }

    /// Only for vkgraph's own kernels.
    pub(crate) fn with_matrices(mut self) -> Self {
        self.custom.has_matrices = true;
        self
    }

    /// The same op for the CPU, which cannot run WGSL.
    ///
    /// It gets each input's elements in row-major order, and fills the output, which starts as
    /// zeros. An `f64` holds every `f32` and every `i32` exactly.
    pub fn cpu(mut self, compute: impl Fn(&[&[f64]], &mut [f64]) + Send + Sync + 'static) -> Self {
        self.custom.cpu = Some(Box::new(compute));
        self
    }

    /// Makes the op differentiable. From the inputs, the output and the output's gradient, `build`
    /// builds each input's gradient, in that input's shape, or `None` for an input that has none.
    pub fn gradient(
        mut self,
        build: impl for<'a> Fn(&[Tensor<'a>], Tensor<'a>, Tensor<'a>) -> Vec<Option<Tensor<'a>>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.custom.gradient = Some(Box::new(build));
        self
    }
}

impl Graph {
    /// Adds a custom op. Its WGSL is checked when the graph is compiled for a Vulkan device.
    #[track_caller]
    pub fn custom<'g>(&'g self, op: CustomOp<'g>) -> Tensor<'g> {
        let CustomOp { custom, inputs, shape, complaint } = op;
        self.build(custom.name, |at| {
            let inputs = self.operands(&(0..).map(Role::Part).zip(inputs).collect::<Vec<_>>())?;
            complaint.map_or(Ok(()), Err)?;
            let declared = ValueType { dtype: custom.dtype, shape };
            self.add_as(Arc::new(custom), inputs, declared, at)
        })
    }
}

impl Primitive for Arc<Custom> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        self.check()?;
        for role in (0..).map(Role::Part).take(self.input_names.len()) {
            operands.take(role, Kind::NumbersOrEncoded)?;
        }
        gives(self.dtype, &operands.declared()?.shape)
    }

    fn cuts(&self, _: Cutter<'_>) -> Vec<Cut> {
        // Its kernel may read any element for any other.
        Vec::new()
    }

    fn fusion(&self) -> Fusion {
        Fusion::Epilogue
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        let op = format!("{} at {}", self.name, step.node.location);
        let build = self.gradient.as_ref();
        let build =
            build.ok_or_else(|| format!("{op} has no gradient; see `CustomOp::gradient`"))?;
        let roles = || (0..).map(Role::Part).zip(&self.input_names);
        let inputs: Vec<_> = roles().map(|(role, _)| step.input(role)).collect();
        let gradients = build(&inputs, step.output(0), step.dy());
        let (given, wanted) = (gradients.len(), inputs.len());
        require!(given == wanted, "{op} gave {given} gradients for {wanted} inputs");
        for ((role, name), gradient) in roles().zip(gradients) {
            step.give(role, |step| {
                let gradient =
                    gradient.ok_or_else(|| format!("{op} has no gradient for {name:?}"))?;
                let operand = step.graph().operand(gradient)?;
                let (has, wanted) = (operand.shape(), step.node[role].shape());
                require!(has == wanted, "{op} gave {name:?} a gradient of {has}, not {wanted}");
                Ok(widened(gradient))
            })?;
        }
        Ok(())
    }
}

impl Custom {
    fn check(&self) -> Checked<()> {
        let dtype = self.dtype;
        require!(dtype.is_float() || dtype == DType::I32, "a kernel cannot emit {dtype}");
        if let Some(Grid::Invocations(count) | Grid::Workgroups { count, .. }) = self.grid {
            require!((1..1 << 31).contains(&count), "it runs {count} times, not 1 to 2^31 - 1");
        }
        if let Some(Grid::Workgroups { threads, .. }) = self.grid {
            require!(
                threads.is_power_of_two() && threads <= MAX_THREADS,
                "{threads} threads are not a power of two up to {MAX_THREADS}"
            );
        }
        if let Some(flops) = self.flops {
            require!(flops.is_finite() && flops >= 0.0, "it takes {flops} operations");
        }

        let accessors = self.input_names.iter().flat_map(|x| [x.clone(), format!("{x}_4")]);
        let mut taken = Vec::from(RESERVED_NAMES.map(str::to_owned));
        for name in accessors.chain(self.constants.iter().map(|(name, _)| name.clone())) {
            require!(
                name.starts_with(|c: char| c.is_ascii_alphabetic())
                    && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'),
                "{name:?} is not a WGSL name"
            );
            require!(!taken.contains(&name), "the kernel already has something named {name:?}");
            taken.push(name);
        }
        Ok(())
    }
}

impl PartialEq for Custom {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Custom {}

impl Hash for Custom {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self, state);
    }
}

impl fmt::Debug for Custom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
