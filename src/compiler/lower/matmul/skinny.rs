//! A quantized matrix times a handful of tokens, on cooperative matrices of the known layout.

use std::ops::RangeInclusive;

use super::product::Product;
use crate::compiler::fused::{HeadRope, Node};
use crate::compiler::lower::formats::has_wide_range;
use crate::compiler::lower::kernel::{Kernel, splice};
use crate::compiler::lower::lowerer::Lowerer;
use crate::compiler::lower::operand;
use crate::compiler::lower::recipe::wgsl;
use crate::compiler::lower::variant::{combinations, distance, ranked};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::limits::Limits;
use crate::options::Options;

/// For one token, `vector` has less to do for each weight. Above these, rounding the activations in
/// every workgroup costs more than the dispatches that the tiled product adds.
const TOKENS: RangeInclusive<usize> = 2..=16;
/// From this many weights on, that point comes at half as many tokens.
const LARGE_MATRIX: usize = 1 << 22;
/// The elements of a row that a subgroup takes at a time.
const STEP: usize = 128;

pub(super) fn suits(product: &Product, limits: &Limits, options: &Options) -> bool {
    limits.known_matrix_layout
        && product.dtype.is_quantized()
        && product.cooperative_side(limits, options).is_some()
        && !product.has_experts
        && TOKENS.contains(&product.batch_tokens)
        && (product.batch_tokens <= TOKENS.end() / 2
            || product.outputs * product.depth < LARGE_MATRIX)
}

pub(super) fn can_rotate(product: &Product, limits: &Limits, options: &Options) -> bool {
    let problem = Problem::new(product, limits, options);
    combinations(Variant::CHOICES).any(|variant| problem.can_run(variant.into()))
}

#[derive(Clone, Copy)]
struct Variant {
    row_groups: u32,
    depth_groups: u32,
    /// Of 16 rows, in each subgroup.
    fragments: u32,
    /// In each round.
    steps: u32,
    splits: u32,
}

impl From<[u32; 5]> for Variant {
    fn from([row_groups, depth_groups, fragments, steps, splits]: [u32; 5]) -> Self {
        Self { row_groups, depth_groups, fragments, steps, splits }
    }
}

impl Variant {
    const FIELDS: [&str; 5] = ["row_groups", "depth_groups", "fragments", "steps", "splits"];
    const CHOICES: [&[u32]; 5] =
        [&[1, 2, 4, 8], &[1, 2, 4, 8, 16], &[1, 2], &[1, 2], &[1, 2, 4, 8]];

    fn threads(self) -> u32 {
        32 * self.row_groups * self.depth_groups
    }

    /// Those of both matrices together.
    fn rows(self) -> u32 {
        16 * self.fragments * self.row_groups
    }
}

/// A product as `skinny.wgsl` sees it on one device.
struct Problem<'a> {
    product: &'a Product,
    limits: &'a Limits,
    /// What the kernel has room for: 4, 8 or 16.
    tokens: u32,
}

impl<'a> Problem<'a> {
    fn new(product: &'a Product, limits: &'a Limits, options: &Options) -> Self {
        let tokens = match product.has_size_classes(options) {
            true => *TOKENS.end(),
            false => product.batch_tokens.next_power_of_two().max(4),
        };
        Self { product, limits, tokens: tokens as u32 }
    }

    fn tiles(&self, rows: u32) -> usize {
        let Product { matrix_count, outputs, matrices, .. } = *self.product;
        matrix_count * (outputs * matrices).div_ceil(rows as usize)
    }

    /// The floats in one workgroup's results, with their padding.
    fn results(&self, variant: Variant) -> u32 {
        self.tokens * (variant.rows() + 4)
    }

    fn shared_bytes(&self, variant: Variant, buffers: u32) -> u32 {
        // A token's step is 256 bytes, 32 of padding and a factor.
        let staged = buffers * variant.steps * self.tokens * 292;
        // The norm of a head and the splits take a few words.
        variant.depth_groups * staged.max(4 * self.results(variant)) + variant.threads() / 8 + 16
    }

    /// A second one spares a barrier in each round.
    fn buffers(&self, variant: Variant) -> u32 {
        let has_room = self.shared_bytes(variant, 2) <= self.limits.max_shared_bytes;
        if variant.row_groups > 1 && has_room { 2 } else { 1 }
    }

    /// Whether the workgroup's rows hold what rope combines.
    fn keeps_heads_together(&self, variant: Variant) -> bool {
        self.product.rope.is_none_or(|HeadRope { head_len, .. }| {
            match self.product.has_whole_heads() {
                true => (variant.rows() as usize).is_multiple_of(head_len),
                false => head_len.is_multiple_of(2),
            }
        })
    }

    fn can_run(&self, variant: Variant) -> bool {
        // More threads, or more quads of activations in flight in each, would spill.
        variant.threads() <= self.limits.max_workgroup_size.min(512)
            && variant.steps * self.tokens <= 8 * variant.row_groups
            && self.shared_bytes(variant, 1) <= self.limits.max_shared_bytes
            && self.keeps_heads_together(variant)
    }

    /// The shape that serves best where nothing constrains it, as measured on an H100.
    fn ideal(&self) -> Variant {
        let (product, cores) = (self.product, self.limits.compute_units as usize);
        let to_fill = |each_core: usize, rows: u32| {
            (each_core * cores / self.tiles(rows)).clamp(1, 16) as u32
        };
        // This many subgroups stage a step with one turn each.
        let stagers = self.tokens / 4;
        let head = product.rope.filter(|_| product.has_whole_heads());
        if head.is_none() && self.tiles(96) >= cores {
            let row_groups = (2 * stagers).min(4);
            let fragments = stagers.min(2);
            return Variant {
                row_groups,
                depth_groups: 4 / row_groups,
                fragments,
                steps: 2,
                splits: 1,
            };
        }
        // A workgroup of many rows stages few activations for each weight. Only splitting k among
        // workgroups then keeps the cores busy.
        if head.is_some() || stagers == 4 {
            let row_groups = head.map_or(4, |head| (head.head_len as u32 / 16).clamp(4, 8));
            let splits = to_fill(2, 16 * row_groups);
            return Variant { row_groups, depth_groups: 1, fragments: 1, steps: 2, splits };
        }
        // Products that share a norm run side by side, and each gets a part of the device.
        let depth_groups = if product.norm.is_some() { 4 } else { to_fill(16, 16) };
        let steps = if stagers == 1 && product.depth > 8192 { 2 } else { 1 };
        Variant { row_groups: stagers, depth_groups, fragments: 1, steps, splits: 1 }
    }

    /// How far a variant is from that, or `None` if it cannot run.
    fn penalty(&self, variant: Variant) -> Option<f64> {
        let Variant { row_groups, depth_groups, fragments, steps, splits } = variant;
        let (best, all_steps) = (self.ideal(), self.product.depth.div_ceil(STEP));
        let padded = all_steps.next_multiple_of((depth_groups * splits * steps) as usize);
        self.can_run(variant).then(|| {
            4.0 * distance(padded as f64, all_steps as f64)
                + 2.0 * distance(row_groups, best.row_groups)
                + distance(depth_groups, best.depth_groups)
                + distance(fragments, best.fragments)
                + distance(splits, best.splits)
                + 0.5 * distance(steps, best.steps)
        })
    }
}

impl Lowerer<'_> {
    pub(super) fn skinny_product(&mut self, node: &Node, product: &Product) -> Result<()> {
        let problem = Problem::new(product, self.limits, self.options);
        let key = format!("matmul/skinny {}", product.describe());
        let variants = || ranked(combinations(Variant::CHOICES), |it| problem.penalty(it.into()));
        let no_variant = || Error::Internal(format!("no variant suits {}", product.describe()));
        let (variant, tunable) =
            self.choose(key, Variant::FIELDS, variants).ok_or_else(no_variant)?;
        let variant = Variant::from(variant);

        let (tiles, buffers) = (problem.tiles(variant.rows()), problem.buffers(variant));
        let parts = [tiles, variant.splits as usize, problem.results(variant) as usize];
        let has_bindings = node.inputs.len() + 2 <= self.limits.max_bindings as usize;
        let scratch = (variant.splits > 1 && has_bindings && self.limits.device_fences)
            .then(|| (self.scratch(DType::F32, parts), self.counters(tiles)))
            .filter(|(parts, _)| operand::fits(parts, self.limits));
        let splits = if scratch.is_some() { variant.splits } else { 1 };

        let mut kernel = Kernel::new(self, wgsl!("matmul/skinny"), variant.threads());
        kernel.assume_shared_bytes(problem.shared_bytes(variant, buffers)).tunable(tunable);
        kernel.use_coopmat(16);
        let scales_weights = self.may_overflow(node) || has_wide_range(product.dtype);
        kernel
            .include(wgsl!("common/known_layout"))
            .decode_to_halves(product.dtype, scales_weights);
        kernel.include(wgsl!("matmul/skinny_activations"));
        kernel.size("ROW_GROUPS", variant.row_groups).size("DEPTH_GROUPS", variant.depth_groups);
        kernel.size("TOKENS", problem.tokens).size("ROW_FRAGMENTS", variant.fragments);
        kernel.size("STEPS", variant.steps).size("BUFFERS", buffers).size("SPLITS", splits);
        kernel.set("SCALES_WEIGHTS", scales_weights);
        product.declare(&mut kernel, node)?;
        product.declare_norm(&mut kernel, node)?;
        product.declare_tail(&mut kernel, node)?;
        if let Some((parts, arrivals)) = &scratch {
            kernel.include(wgsl!("matmul/skinny_splits")).count_arrivals(parts, arrivals);
        } else {
            splice!(kernel, "fn merge_splits(tile: u32, split: u32) -> bool {{ return true; }}");
        }
        let draft =
            kernel.finish(tiles * splits as usize, product.cost(node, product.matrix_count));
        self.launch(node, draft)
    }
}
