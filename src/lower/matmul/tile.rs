//! Tiled products, on cooperative matrices or in plain f32.

use super::Product;
use super::prepare::{MAX_EXPERT_TILE, expert_tiles, half_pitch};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::ir::{Node, Operand};
use crate::limits::Limits;
use crate::lower::epilogue::Results;
use crate::lower::kernel::{Kernel, splice, subgroup_size, threads_up_to, wgsl};
use crate::lower::variant::{combinations, ranked};
use crate::lower::{Cost, Lowerer, Tunable};

#[derive(Clone, Copy)]
struct Variant {
    /// The tile. Its rows are those of both matrices together.
    rows: u32,
    tokens: u32,
    depth: u32,
    /// What one subgroup sums on cooperative matrices, or else one thread.
    part_rows: u32,
    part_tokens: u32,
    buffers: u32,
    splits: u32,
}

impl From<[u32; 7]> for Variant {
    fn from([rows, tokens, depth, part_rows, part_tokens, buffers, splits]: [u32; 7]) -> Self {
        Self { rows, tokens, depth, part_rows, part_tokens, buffers, splits }
    }
}

impl Variant {
    const FIELDS: [&str; 7] =
        ["rows", "tokens", "depth", "part_rows", "part_tokens", "buffers", "splits"];

    fn parts(self) -> u32 {
        (self.rows / self.part_rows) * (self.tokens / self.part_tokens)
    }
}

/// A product as the tiled kernels see it on one device.
struct Problem<'a> {
    product: &'a Product,
    limits: &'a Limits,
    /// Of the cooperative matrices, if they are used.
    side: Option<u32>,
}

impl Problem<'_> {
    fn threads(&self, variant: Variant) -> u32 {
        variant.parts() * self.side.map_or(1, |_| subgroup_size(self.limits))
    }

    fn token_tiles(&self, variant: Variant) -> usize {
        let Product { has_experts, matrix_count, batch_tokens, .. } = *self.product;
        match has_experts {
            true => expert_tiles(self.product, variant.tokens as usize),
            false => matrix_count * batch_tokens.div_ceil(variant.tokens as usize),
        }
    }

    fn groups(&self, variant: Variant) -> usize {
        let row_tiles =
            (self.product.outputs * self.product.matrices).div_ceil(variant.rows as usize);
        self.token_tiles(variant) * row_tiles * variant.splits as usize
    }

    fn shared_bytes(&self, variant: Variant) -> u32 {
        let Variant { rows, tokens, depth, buffers, .. } = variant;
        let Some(side) = self.side else { return (rows + tokens) * (4 * depth + 16) };
        let patches = variant.parts() * self.product.matrices as u32 * side * (4 * side + 16);
        patches.max(buffers * (rows + tokens) * (2 * depth + 16))
    }

    fn can_run(&self, variant: Variant) -> bool {
        let Variant { rows, tokens, depth, part_rows, part_tokens, splits, .. } = variant;
        let (product, limits) = (self.product, self.limits);
        let threads = self.threads(variant);
        let split_bytes = 4 * u64::from(splits) * (product.tokens * product.outputs) as u64;
        part_rows <= rows
            && part_tokens <= tokens
            && part_rows >= self.side.unwrap_or(1) * product.matrices as u32
            && (subgroup_size(limits).max(depth / 4)..=limits.max_workgroup_size).contains(&threads)
            && self.shared_bytes(variant) <= limits.max_shared_bytes
            && (self.side.is_some() || tokens * depth / 4 >= threads)
            && (!product.has_experts || tokens as usize <= MAX_EXPERT_TILE)
            && (splits == 1 || product.depth >= (2 * splits * depth) as usize)
            && (splits == 1 || split_bytes < limits.max_binding_bytes.min(1 << 30))
    }

    /// A model of the time that a variant takes, or `None` if it cannot run. Its unit is one
    /// multiply-add on one core, and its constants are fitted to `vkgraph tune --list` on an H100.
    fn time(&self, variant: Variant) -> Option<f64> {
        /// In a core. Other GPUs have as many or up to three times more.
        const REGISTERS: f64 = 65_536.0;
        /// The wait for one step's loads and barriers.
        const LATENCY: f64 = 9e5;
        /// A dispatch of `sum_splits.wgsl`, and each value that it reads.
        const MERGE: [f64; 2] = [15e6, 330.0];

        self.can_run(variant).then_some(())?;
        let Variant { rows, tokens, depth, part_rows, part_tokens, splits, .. } = variant;
        let [rows, tokens, depth, part_rows, part_tokens, splits] =
            [rows, tokens, depth, part_rows, part_tokens, splits].map(f64::from);
        let (product, cores) = (self.product, f64::from(self.limits.compute_units));
        let threads = f64::from(self.threads(variant));
        let in_flight = (tokens + rows / 3.0) * depth / 8.0 / threads;
        let registers = rows * tokens + threads * (4.0 * in_flight + 32.0);
        (in_flight <= 12.0 && registers <= 0.85 * REGISTERS).then_some(())?;
        let by_registers = REGISTERS / (registers + threads * (5.5 * in_flight + 12.0));
        let by_shared =
            4.5 * f64::from(self.limits.max_shared_bytes) / f64::from(self.shared_bytes(variant));
        let resident =
            by_registers.max(REGISTERS / 255.0 / threads).min(by_shared).floor().clamp(1.0, 16.0);

        // An expert's last tile is half full on average.
        let busy_share = match product.has_experts {
            true => {
                let busy = product.tokens as f64 / tokens + 0.5 * product.matrix_count as f64;
                busy.max(product.matrix_count as f64) / self.token_tiles(variant) as f64
            }
            false => 1.0,
        };
        let groups = self.groups(variant) as f64 * busy_share.min(1.0);
        let each_core = (groups / cores).ceil();
        let rounds = (each_core / resident).ceil();
        // The arithmetic with its reads of shared memory, then filling the tile.
        let reach = f64::from(self.side.unwrap_or(8)) / 2.2;
        let arithmetic = rows * tokens * (1.0 + reach / part_rows + reach / part_tokens);
        let work = depth * (arithmetic + 56.0 * rows + 40.0 * tokens) + 1500.0 * rows;
        let step = each_core * work + rounds * (LATENCY + 24.0 * work / threads);
        let steps = product.depth as f64 / splits / depth + 1.9;
        let merged = splits * (product.tokens * product.outputs * product.matrices) as f64;
        let merge = if splits > 1.0 { MERGE[0] + MERGE[1] * merged / cores } else { 0.0 };
        Some(steps * step + merge)
    }

    fn variants(&self) -> Vec<[u32; 7]> {
        let splits = &[1, 2, 4, 8];
        let penalty = |variant: [u32; 7]| self.time(variant.into());
        let Some(side) = self.side else {
            let tiles = [
                &[32, 64, 128][..],
                &[16, 32, 64, 128],
                &[32],
                &[2, 4, 8],
                &[2, 4, 8],
                &[1],
                splits,
            ];
            return ranked(combinations(tiles), penalty);
        };
        let sides = [1, 2, 4, 8, 16].map(|fragments| fragments * side);
        let tiles =
            [&sides[1..], &sides, &[32, 64, 128, 256], &sides[..3], &sides[..3], &[1, 2], splits];
        ranked(combinations(tiles), penalty)
    }
}

impl Lowerer<'_> {
    pub(super) fn tiled_product(&mut self, node: &Node, product: &Product) -> Result<()> {
        let side = product.cooperative_side(self.limits, self.options);
        let problem = Problem { product, limits: self.limits, side };
        let file = side.map_or(wgsl!("matmul/tile_float"), |_| wgsl!("matmul/tile_cooperative"));
        let key = format!("{} {}", file.path, product.describe());
        let no_variant = || Error::Internal(format!("no tile suits {}", product.describe()));
        let (variant, tunable) =
            self.choose(key, Variant::FIELDS, || problem.variants()).ok_or_else(no_variant)?;
        let variant = Variant::from(variant);
        let Variant { rows, tokens, depth, part_rows, part_tokens, buffers, splits } = variant;

        let (x, factors) = match side {
            Some(_) => {
                self.halves(node, product).map(|(halves, factors)| (halves, Some(factors)))?
            }
            None => (self.normalized(node, product)?, None),
        };
        let grouping = product
            .has_experts
            .then(|| self.grouping(node, product, tokens as usize))
            .transpose()?;
        let part_shape = [splits as usize, product.tokens * product.outputs];
        let part_count = if splits > 1 { product.matrices } else { 0 };
        let parts: Vec<Operand> =
            (0..part_count).map(|_| self.scratch(DType::F32, part_shape)).collect();

        let mut kernel = Kernel::new(self, file, problem.threads(variant));
        kernel.tunable(tunable.clone());
        kernel.include(wgsl!("matmul/tile"));
        kernel.size("TILE_ROWS", rows).size("TILE_TOKENS", tokens).size("TILE_DEPTH", depth);
        kernel.set("TOKEN_TILES", problem.token_tiles(variant));
        kernel.set("ALL_TOKENS", product.tokens).set("SPLITS", splits);
        product.declare(&mut kernel, node)?;
        match &grouping {
            Some(grouping) => {
                kernel.include(wgsl!("matmul/tiles_by_expert")).read("grouping", grouping)?
            }
            None => kernel.include(wgsl!("matmul/tiles_in_order")),
        };
        if let (Some(side), Some(factors)) = (side, &factors) {
            kernel.use_coopmat(side);
            kernel.size("ROW_GROUPS", rows / part_rows).size("BUFFERS", buffers);
            kernel.set("X_PITCH", half_pitch(product.depth) / 8);
            kernel.read("x", &x)?.read("x_factors", factors)?;
            if product.dtype.is_quantized() {
                kernel.include(wgsl!("matmul/chunk_halves")).use_f16();
            } else {
                splice!(
                    kernel,
                    "fn tile_halves(packed: Packed, run: u32, octet: u32) -> vec4<u32> {{ return weight_halves(packed, run, octet); }}"
                );
            }
        } else {
            kernel.size("THREAD_ROWS", part_rows).size("THREAD_TOKENS", part_tokens);
            kernel.read_rows("x", &x, product.depth)?;
        }
        if parts.is_empty() {
            kernel.emit(node, Results::floats(2), product.outputs)?;
        } else {
            kernel.emit_to_scratch(&parts, product.outputs);
        }
        let cost = product.cost(node, product.matrix_count.min(product.tokens));
        let draft = kernel.finish(problem.groups(variant), cost);
        self.launch(node, draft)?;
        if parts.is_empty() { Ok(()) } else { self.sum_splits(node, &parts, tunable) }
    }

    fn sum_splits(&mut self, node: &Node, parts: &[Operand], tunable: Tunable) -> Result<()> {
        let (splits, count) = (parts[0].shape()[0], parts[0].shape()[1]);
        let threads = threads_up_to(256, self.limits);
        let mut kernel = Kernel::new(self, wgsl!("matmul/sum_splits"), threads);
        kernel.tunable(Tunable { is_follow_up: true, ..tunable });
        kernel.set("SPLITS", splits).read_rows("parts", &parts[0], count)?;
        kernel.read_or("second_parts", parts.get(1), count, ("f32", "0.0"))?;
        kernel.emit(node, Results::floats(2), count)?;
        let sums = (splits * parts.len() * count) as f64;
        let cost = Cost { flops: sums, bytes: 4.0 * (sums + count as f64) };
        let draft = kernel.finish(count.div_ceil(4 * threads as usize), cost);
        self.launch(node, draft)
    }
}
