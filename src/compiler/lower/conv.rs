//! Convolution, as a tiled product whose matrix of patches is never stored.

use super::expression::Results;
use super::kernel::{Combine, Kernel, splice, subgroup_size, threads_up_to};
use super::launch::Cost;
use super::lowerer::{Lowerer, helper};
use super::matmul::{Method, Product, half_pitch};
use super::operand::{self, device_bytes};
use super::recipe::wgsl;
use crate::compiler::fused::Node;
use crate::dtype::{DType, Shape};
use crate::error::Result;
use crate::graph::expr::Expr;
use crate::graph::ir::{Operand, Role, Value, ValueType};
use crate::graph::prim::Sweep;
use crate::limits::Limits;

type Extents = [usize; 3];

fn volume(extents: Extents) -> usize {
    extents.into_iter().fold(1, usize::saturating_mul)
}

fn spatial(shape: &Shape) -> Extents {
    [shape[3], shape[4], shape[5]]
}

/// The sizes of a convolution.
#[derive(Clone, Copy)]
struct Problem {
    samples: usize,
    groups: usize,
    /// In a group, as are the filters.
    channels: usize,
    filters: usize,
    input: Extents,
    taps: Extents,
    output: Extents,
    sweeps: [Sweep; 3],
}

/// What a dispatch of `stage.wgsl` does about f16's range.
#[derive(Clone, Copy)]
enum Scaling<'a> {
    None,
    /// It finds the bits of each image's largest magnitude.
    Measure(&'a Operand),
    /// It stages those images again that these call for.
    Repeat(&'a Operand),
}

/// How `stage.wgsl` copies each image.
struct Staging {
    extents: Extents,
    steps: Extents,
    padding: Extents,
    /// Elements from one image to the next.
    pitch: usize,
}

impl Problem {
    fn of(node: &Node, sweeps: [Sweep; 3]) -> Self {
        let (x, weight) = (node[Role::X].shape(), node[Role::Weight].shape());
        let (input, taps, output) = (spatial(x), spatial(weight), spatial(&node.output().shape));
        let (samples, groups, channels, filters) = (x[0], x[1], x[2], weight[1]);
        Self { samples, groups, channels, filters, input, taps, output, sweeps }
    }

    fn depth(&self) -> usize {
        self.channels * volume(self.taps)
    }

    fn product(&self, dtype: DType) -> Product {
        let rows = self.samples * volume(self.output);
        Product::of_patches(dtype, self.groups, self.filters, rows, self.depth())
    }

    /// In `f32`, staging only spares each tap its test of the bounds, and it pads the channels.
    fn repays_staging(&self) -> bool {
        volume(self.taps) > 1 && 8 * self.channels >= 7 * self.channels.next_multiple_of(8)
    }

    /// Whether any window reaches outside the image.
    fn is_padded(&self) -> bool {
        let reach = |i: usize| self.sweeps[i].reach(self.output[i], self.taps[i]);
        (0..3).any(|i| self.sweeps[i].padding != 0 || reach(i) > self.input[i])
    }

    fn cost(&self, node: &Node) -> Cost {
        let outputs = node.output().shape.elements() as f64;
        let bytes = device_bytes(&node[Role::X]) + device_bytes(&node[Role::Weight]);
        Cost { flops: 2.0 * outputs * self.depth() as f64, bytes: bytes + 4.0 * outputs }
    }

    /// The problem on the staged input, and how to stage that and the filters. Along an axis with
    /// one tap, staging takes the stride upon itself, and skips what no filter meets.
    fn staged(&self) -> (Self, [Staging; 2]) {
        let steps = [0, 1, 2].map(|i| if self.taps[i] == 1 { self.sweeps[i].stride } else { 1 });
        let sweep = |i: usize| Sweep { stride: self.sweeps[i].stride / steps[i], ..self.sweeps[i] };
        let sweeps = [0, 1, 2].map(sweep);
        let input = [0, 1, 2].map(|i| sweeps[i].reach(self.output[i], self.taps[i]));
        let staged = Self { channels: self.channels.next_multiple_of(8), input, sweeps, ..*self };
        let padding = self.sweeps.map(|sweep| sweep.padding);
        let pitch = volume(input).saturating_mul(staged.channels);
        let images = Staging { extents: input, steps, padding, pitch };
        let pitch = half_pitch(staged.depth());
        (staged, [images, Staging { extents: self.taps, steps: [1; 3], padding: [0; 3], pitch }])
    }

    /// Tiles pay where there are filters to fill them, or a long sum to split.
    fn is_tiled(&self, limits: &Limits) -> bool {
        let fits = |images: usize, staging: &Staging| {
            let len = images.saturating_mul(staging.pitch).min(1 << 40);
            let of = ValueType { dtype: DType::F32, shape: [len].into() };
            operand::fits(&Operand::whole(Value::first(0), &of), limits)
        };
        let (_, [images, filters]) = self.staged();
        (self.filters > 8 || self.depth() > 2048)
            && fits(self.samples * self.groups, &images)
            && fits(self.groups * self.filters, &filters)
    }

    fn declare(&self, kernel: &mut Kernel<'_>) {
        kernel.include(wgsl!("conv/space")).include(wgsl!("conv/sweep"));
        kernel.set_axes("IN", self.input).set_axes("OUT", self.output).set_axes("TAPS", self.taps);
        kernel.set_axes("STRIDE", self.sweeps.map(|sweep| sweep.stride));
        kernel.set_axes("DILATION", self.sweeps.map(|sweep| sweep.dilation));
    }
}

impl Kernel<'_> {
    fn set_axes(&mut self, name: &str, values: Extents) -> &mut Self {
        let axes = ["D", "H", "W"].into_iter().zip(values);
        axes.fold(self, |kernel, (axis, value)| kernel.set(format!("{name}_{axis}"), value))
    }

    /// Defines `image_scale(image)`, the power of two that brings an image into f16's range.
    fn scale_images(&mut self, largest: Option<&Operand>) -> Result<()> {
        match largest {
            Some(largest) => {
                _ = self.include(wgsl!("conv/image_scales")).read("largest", largest)?
            }
            None => splice!(self, "fn image_scale(image: u32) -> f32 {{ return 1.0; }}"),
        }
        Ok(())
    }
}

/// The node with its results in the product's order, which is by filter and then by sample.
fn by_filter(node: &Node) -> Option<Node> {
    let mut reordered = node.clone();
    let shape = &node.output().shape;
    for (role, operand) in reordered.inputs.iter_mut().filter(|_| shape[0] > 1) {
        match role {
            Role::Arg(_) | Role::Destination => {
                operand.layout = operand.layout.reshape(shape)?.permute(&[1, 2, 0, 3, 4, 5]);
            }
            Role::Rows => return None,
            _ => {}
        }
    }
    Some(reordered)
}

pub(super) fn can_run(node: &Node, spare_bindings: usize) -> bool {
    // The images' scales take a binding.
    spare_bindings >= 1 && by_filter(node).is_some()
}

impl Lowerer<'_> {
    pub(super) fn conv(&mut self, node: &Node, sweeps: [Sweep; 3]) -> Result<()> {
        let problem = Problem::of(node, sweeps);
        match by_filter(node).filter(|_| problem.is_tiled(self.limits)) {
            Some(reordered) => self.tiled_conv(&reordered, &problem),
            None => self.direct_conv(node, &problem),
        }
    }

    fn direct_conv(&mut self, node: &Node, problem: &Problem) -> Result<()> {
        let positions = volume(problem.output);
        let quads = problem.filters.div_ceil(4).min(2);
        // A software driver would unroll a long chunk slowly, and gain nothing.
        let longest = if subgroup_size(self.limits) >= 32 { 32 } else { 9 };
        let chunk = problem.depth().div_ceil(problem.depth().div_ceil(longest));
        let (images, cores) =
            (problem.samples * problem.groups, self.limits.compute_units as usize);
        let is_large = positions >= 512 && images * positions >= 8192 * cores;
        let [depth, height, width] = problem.output;
        let spots: usize = if is_large && chunk <= 9 { 4 } else { 1 };
        let is_stacked = height >= 4 * spots;
        let places = match is_stacked {
            true => depth * height.div_ceil(spots) * width,
            false => depth * height * width.div_ceil(spots),
        };
        let threads = threads_up_to(places.next_power_of_two().clamp(32, 128) as u32, self.limits);

        let mut kernel = Kernel::new(self, wgsl!("conv/direct"), threads);
        problem.declare(&mut kernel);
        kernel
            .size("FILTER_QUADS", quads)
            .size("CHUNK", chunk)
            .size("SPOTS", spots)
            .set("STACKED", is_stacked)
            .set("GROUPS", problem.groups);
        kernel.set("CHANNELS", problem.channels).set("FILTERS", problem.filters);
        kernel.set_axes("PAD", problem.sweeps.map(|sweep| sweep.padding));
        kernel.read("x", &node[Role::X])?.read("weight", &node[Role::Weight])?;
        kernel.emit(node, Results::floats(1), positions)?;
        let blocks = problem.filters.div_ceil(4 * quads) * places.div_ceil(threads as usize);
        let draft = kernel.finish(images * blocks, problem.cost(node));
        self.launch(node, draft)
    }

    fn tiled_conv(&mut self, node: &Node, problem: &Problem) -> Result<()> {
        let (x, weight) = (&node[Role::X], &node[Role::Weight]);
        let (staged, [of_images, of_filters]) = problem.staged();
        let product = staged.product(weight.dtype);
        let side = product.cooperative_side(self.limits, self.options);
        if side.is_none() && !problem.repays_staging() {
            return self.conv_in_place(node, problem);
        }
        let dtype = if side.is_some() { DType::F16 } else { DType::F32 };
        let tiling = self.tiling(&product, &product, side.map_or(Method::Float, Method::Shared))?;

        let needs_scale = dtype == DType::F16 && x.dtype != DType::F16;
        let mut room = |x: &Operand, staging: &Staging| {
            self.scratch(dtype, [x.shape()[0] * x.shape()[1], staging.pitch])
        };
        let (images, filters) = (room(x, &of_images), room(weight, &of_filters));
        let largest = needs_scale.then(|| self.counters(images.shape()[0]));
        let passes = match &largest {
            Some(largest) => vec![Scaling::Measure(largest), Scaling::Repeat(largest)],
            None => vec![Scaling::None],
        };
        for scaling in passes {
            self.stage(node, x, &images, &of_images, scaling)?;
        }
        self.stage(node, weight, &filters, &of_filters, Scaling::None)?;

        let parts = self.room_for_parts(&product, &tiling);
        self.multiply_tiles(
            node,
            &product,
            &tiling,
            parts.as_ref(),
            problem.cost(node),
            |kernel| {
                staged.declare(kernel);
                product.declare_sizes(kernel);
                kernel.include(wgsl!("conv/patches")).set("OCTETS", staged.channels / 8);
                kernel.include(wgsl!("matmul/tiles_in_order")).read("staged", &images)?;
                kernel.read_rows("x", &filters, of_filters.pitch)?;
                let Some(_) = side else {
                    kernel.include(wgsl!("conv/staged_floats"));
                    return Ok(());
                };
                kernel.include(wgsl!("conv/staged_halves")).scale_images(largest.as_ref())
            },
        )?;
        parts.map_or(Ok(()), |parts| self.sum_splits(node, &parts))
    }

    /// The tiled product in `f32`, of the operands as they lie.
    fn conv_in_place(&mut self, node: &Node, problem: &Problem) -> Result<()> {
        let product = problem.product(DType::F32);
        let tiling = self.tiling(&product, &product, Method::Float)?;
        let parts = self.room_for_parts(&product, &tiling);
        let bind = |kernel: &mut Kernel<'_>| {
            problem.declare(kernel);
            product.declare_sizes(kernel);
            kernel.include(wgsl!("conv/patches_in_place")).include(wgsl!("matmul/tiles_in_order"));
            kernel.set("CHANNELS", problem.channels).set("IS_PADDED", problem.is_padded());
            kernel.set_axes("PAD", problem.sweeps.map(|sweep| sweep.padding));
            kernel.read("image", &node[Role::X])?;
            kernel.read_rows("x", &node[Role::Weight], product.depth).map(drop)
        };
        self.multiply_tiles(node, &product, &tiling, parts.as_ref(), problem.cost(node), bind)?;
        parts.map_or(Ok(()), |parts| self.sum_splits(node, &parts))
    }

    /// Copies `x (A, B, C, D, H, W)` to `staged`.
    fn stage(
        &mut self,
        node: &Node,
        x: &Operand,
        staged: &Operand,
        staging: &Staging,
        scaling: Scaling<'_>,
    ) -> Result<()> {
        let (images, octets) = (staged.shape()[0], staging.pitch / 8);
        let cores = self.limits.compute_units as usize;
        let threads = threads_up_to(if octets > 128 { 256 } else { 64 }, self.limits);
        let fills_device = images * octets >= 64 * threads as usize * cores;
        let each: usize = if fills_device && octets >= 4 * threads as usize { 4 } else { 1 };
        let is_repeat = matches!(scaling, Scaling::Repeat(_));
        // The workgroups of a repeat mostly end at once, so there are few of them.
        let most_parts = if is_repeat { (8 * cores).div_ceil(images) } else { usize::MAX };
        let parts = octets.div_ceil(each * threads as usize).min(most_parts);

        let mut kernel = Kernel::new(self, wgsl!("conv/stage"), threads);
        kernel.include(wgsl!("conv/space")).size("OCTETS_EACH", each);
        kernel.set("PARTS", parts).set("CHANNELS", x.shape()[2]).set("PITCH", octets);
        kernel.set("HALVES", staged.dtype == DType::F16).set("IS_REPEAT", is_repeat);
        kernel.set_axes("IN", spatial(x.shape())).set_axes("STAGED", staging.extents);
        kernel.set_axes("STEP", staging.steps).set_axes("PAD", staging.padding);
        kernel.read("x", x)?.write("staged", staged);
        kernel.scale_images(if let Scaling::Repeat(largest) = scaling {
            Some(largest)
        } else {
            None
        })?;
        if let Scaling::Measure(largest) = scaling {
            kernel.include(wgsl!("conv/largest")).bind_scratch("LARGEST_BINDING", largest);
            kernel.team("team_max", threads, Combine::Max, "f32");
        } else {
            splice!(kernel, "fn note_largest(image: u32, own: f32) {{}}");
        }
        let cost = Cost { flops: 0.0, bytes: device_bytes(x) + device_bytes(staged) };
        let draft = kernel.finish(images * parts, cost);
        self.launch(&helper(Expr::copy(), Vec::new(), staged, node), draft)
    }
}
