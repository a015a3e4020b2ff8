//! Which tile suits a product on a device.

use super::product::{MAX_EXPERT_TILE, Product, expert_tiles};
use crate::compiler::lower::kernel::subgroup_size;
use crate::compiler::lower::occupancy::{Demand, matrix_registers, prefetches};
use crate::compiler::lower::operand::run_len;
use crate::compiler::lower::variant::{combinations, distance, ranked};
use crate::limits::Limits;

#[derive(Clone, Copy)]
pub(super) struct Variant {
    /// The tile. Its rows are those of both matrices together.
    pub rows: u32,
    pub tokens: u32,
    pub depth: u32,
    /// What one subgroup sums on cooperative matrices, or else one thread.
    pub part_rows: u32,
    pub part_tokens: u32,
    pub buffers: u32,
    pub splits: u32,
}

impl From<[u32; 7]> for Variant {
    fn from([rows, tokens, depth, part_rows, part_tokens, buffers, splits]: [u32; 7]) -> Self {
        Self { rows, tokens, depth, part_rows, part_tokens, buffers, splits }
    }
}

impl Variant {
    pub const FIELDS: [&str; 7] =
        ["rows", "tokens", "depth", "part_rows", "part_tokens", "buffers", "splits"];

    fn parts(self) -> u32 {
        (self.rows / self.part_rows) * (self.tokens / self.part_tokens)
    }
}

/// How a tile is multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::compiler::lower) enum Method {
    /// In f32, by single threads.
    Float,
    /// By single threads too, with the activations rounded to 8 bits.
    Integer,
    /// On cooperative matrices of this side, with the weights in shared memory.
    Shared(u32),
    /// The same with a side of 16, and the weights decoded straight into the matrices.
    Registers,
}

impl Method {
    pub fn side(self) -> Option<u32> {
        match self {
            Self::Float | Self::Integer => None,
            Self::Shared(side) => Some(side),
            Self::Registers => Some(16),
        }
    }
}

/// Times in units of about one multiply-add on one core, fitted to `Device::tune` on an H100.
struct Costs {
    /// Reading a factor from shared memory.
    fragment: f64,
    /// Loading and decoding a weight, and loading an activation.
    weight: f64,
    activation: f64,
    /// The wait for one step's loads and barriers.
    latency: f64,
    /// A workgroup of fewer threads than this cannot keep a core busy by itself.
    alone: f64,
    /// Storing and adding up a result of one split.
    partial_sum: f64,
    /// The dispatch that adds those up.
    merge: f64,
    /// The wait for each of a thread's results in the epilogue, which short sums cannot hide.
    result: f64,
    /// The share that is lost with steps of half or twice 64 elements.
    other_depth: f64,
}

impl Costs {
    const REGISTERS: Self = Self {
        fragment: 5.0,
        weight: 45.0,
        activation: 4.0,
        latency: 14e5,
        alone: 115.0,
        partial_sum: 380.0,
        merge: 15e6,
        result: 0.0,
        other_depth: 0.0,
    };
    /// For matrices of the side 8. `fragment` grows with the side.
    const SHARED: Self = Self {
        fragment: 8.0 / 2.2,
        weight: 80.0,
        activation: 40.0,
        latency: 9e5,
        alone: 24.0,
        partial_sum: 330.0,
        ..Self::REGISTERS
    };
    /// For the `f32` products and convolutions of DETR and GroundingDINO.
    const FLOAT: Self = Self {
        fragment: 0.9,
        weight: 15.0,
        activation: 20.0,
        latency: 8e4,
        alone: 35.0,
        partial_sum: 8.0,
        merge: 11e5,
        result: 27e3,
        other_depth: 0.0,
    };
    /// For the convolutions of a ResNet-50, on matrices of the known layout.
    const PATCHES: Self = Self {
        fragment: 47.0,
        weight: 315.0,
        activation: 110.0,
        latency: 36e5,
        alone: 8.0,
        partial_sum: 2300.0,
        merge: 60e6,
        result: 5e5,
        other_depth: 0.14,
    };
}

/// In one of NVIDIA's cores.
const REGISTERS: f64 = 65_536.0;

/// A product as the tiled kernels see it on one device.
pub(super) struct Problem<'a> {
    pub product: &'a Product,
    pub limits: &'a Limits,
    pub method: Method,
}

impl Problem<'_> {
    pub fn threads(&self, variant: Variant) -> u32 {
        variant.parts() * self.method.side().map_or(1, |_| subgroup_size(self.limits))
    }

    fn costs(&self) -> Costs {
        match self.method {
            Method::Registers => Costs::REGISTERS,
            Method::Shared(_) if self.product.has_patches && self.limits.known_matrix_layout => {
                Costs::PATCHES
            }
            Method::Shared(side) => Costs { fragment: f64::from(side) / 2.2, ..Costs::SHARED },
            Method::Integer => Costs::SHARED,
            Method::Float => Costs::FLOAT,
        }
    }

    pub fn token_tiles(&self, variant: Variant) -> usize {
        let Product { has_experts, matrix_count, batch_tokens, .. } = *self.product;
        match has_experts {
            true => expert_tiles(self.product, variant.tokens as usize),
            false => matrix_count * batch_tokens.div_ceil(variant.tokens as usize),
        }
    }

    /// For this many rows of each matrix.
    pub fn tiles(&self, variant: Variant, outputs: usize) -> usize {
        self.token_tiles(variant)
            * (outputs * self.product.matrices).div_ceil(variant.rows as usize)
    }

    /// The first rows of each matrix, which are not split along k: all of them if the variant has no
    /// splits, and else as many as keep every core busy. Rope leaves all to the dispatch that follows.
    pub fn whole_rows(&self, variant: Variant) -> usize {
        let Product { outputs, matrices, has_experts, .. } = *self.product;
        if self.product.rope.is_some() {
            return 0;
        }
        if variant.splits == 1 {
            return outputs;
        }
        // The parts are added up four results at a time.
        if has_experts || !outputs.is_multiple_of(4) {
            return 0;
        }
        let wave = self.limits.compute_units as usize * self.resident(variant) as usize;
        let row_tiles = self.tiles(variant, outputs) / wave * wave / self.token_tiles(variant);
        outputs.min(row_tiles * variant.rows as usize / matrices)
    }

    pub fn shared_bytes(&self, variant: Variant) -> u32 {
        let Variant { rows, tokens, depth, buffers, .. } = variant;
        let Some(side) = self.method.side() else {
            return match self.method {
                Method::Integer => (rows + tokens) * 16 * ((depth / 32 * 3) | 1),
                _ => 4 * (depth * (rows + tokens) + 32),
            };
        };
        let patches = variant.parts() * self.product.matrices as u32 * side * (4 * side + 16);
        let patches = if self.limits.known_matrix_layout { 0 } else { patches };
        let rows = if self.method == Method::Registers { 0 } else { rows };
        patches.max(buffers * (rows + tokens) * (2 * depth + 16))
    }

    fn can_run(&self, variant: Variant) -> bool {
        let Variant { rows, tokens, depth, part_rows, part_tokens, splits, .. } = variant;
        let (product, limits) = (self.product, self.limits);
        let threads = self.threads(variant);
        let split_bytes = 4 * u64::from(splits) * (product.tokens * product.outputs) as u64;
        part_rows <= rows
            && part_tokens <= tokens
            && part_rows >= self.method.side().unwrap_or(1) * product.matrices as u32
            && (subgroup_size(limits).max(depth / 4)..=limits.max_workgroup_size).contains(&threads)
            && self.shared_bytes(variant) <= limits.max_shared_bytes
            && depth as usize >= run_len(product.dtype)
            // Deeper steps pay only where there is little to multiply, and few rows to hold.
            && (depth <= 128 || tokens == 16 && part_rows == 16 * product.matrices as u32)
            && (!product.has_experts || tokens as usize <= MAX_EXPERT_TILE)
            && (splits == 1 || product.depth >= (2 * splits * depth) as usize)
            && (splits == 1 || split_bytes < limits.max_binding_bytes.min(1 << 30))
    }

    /// The share of the tiles that have work. An expert's last tile is half full on average.
    fn busy_share(&self, variant: Variant) -> f64 {
        let Product { has_experts, tokens, matrix_count, .. } = *self.product;
        let busy_tiles = (tokens / variant.tokens as usize + matrix_count / 2).max(matrix_count);
        let share = busy_tiles as f64 / self.token_tiles(variant) as f64;
        if has_experts { share.min(1.0) } else { 1.0 }
    }

    /// For each k, the weights that a workgroup decodes, and those that it reads from shared memory.
    /// Each subgroup that needs a weight reads it from there, or else decodes it itself.
    fn weight_uses(&self, variant: Variant) -> (f64, f64) {
        let uses = f64::from(variant.rows * variant.tokens / variant.part_tokens);
        if self.method == Method::Registers { (uses, 0.0) } else { (variant.rows.into(), uses) }
    }

    /// A thread's loads of 16 bytes in each step, and its sums.
    fn loads_and_sums(&self, variant: Variant) -> (f64, f64) {
        let [rows, tokens, depth] = [variant.rows, variant.tokens, variant.depth].map(f64::from);
        let (threads, (decoded, _)) = (f64::from(self.threads(variant)), self.weight_uses(variant));
        ((tokens + decoded / 3.0) * depth / 8.0 / threads, rows * tokens / threads)
    }

    fn demand(&self, variant: Variant) -> Demand {
        let Variant { part_rows, part_tokens, depth, .. } = variant;
        let (loads, sums) = self.loads_and_sums(variant);
        let multiplying = match self.method.side() {
            Some(side) => {
                let grid = [part_rows / side, part_tokens / side];
                matrix_registers(self.limits, side, grid, depth / 32)
            }
            None if self.method == Method::Integer => sums as u32 + 12 * part_rows + 42,
            None => sums as u32 + 4 * part_rows + 36,
        };
        // Loads are counted as f16 activations and weights of five bits.
        let in_flight = (loads * if self.method == Method::Float { 10.0 } else { 6.0 }) as u32;
        let registers = match prefetches(self.limits) {
            true => multiplying + in_flight,
            false => multiplying.max(sums as u32 + in_flight + 50),
        };
        Demand {
            threads: self.threads(variant),
            registers,
            shared_bytes: self.shared_bytes(variant),
        }
    }

    /// The workgroups that a core holds at once.
    fn resident(&self, variant: Variant) -> f64 {
        if let Some(core) = self.limits.core {
            return self.demand(variant).resident(core).min(16).into();
        }
        let (threads, (loads, sums)) =
            (f64::from(self.threads(variant)), self.loads_and_sums(variant));
        let Variant { rows, tokens, depth, part_rows, part_tokens, .. } = variant;
        let others = match self.method {
            Method::Float => {
                f64::from((rows + tokens) * depth) / threads
                    + f64::from(2 * (part_rows + part_tokens) + 30)
            }
            _ => 8.0 * loads + 46.0,
        };
        let by_registers = REGISTERS / threads / (sums + others).min(255.0);
        let by_shared =
            4.5 * f64::from(self.limits.max_shared_bytes) / f64::from(self.shared_bytes(variant));
        by_registers.min(by_shared).floor().clamp(1.0, 16.0)
    }

    /// Grouped keys and values are narrow products under one norm, which run side by side.
    fn cores(&self) -> f64 {
        let Product { norm, matrices, outputs, depth, has_experts, .. } = *self.product;
        let is_narrow = norm.is_some() && matrices == 1 && !has_experts && 2 * outputs <= depth;
        let shares = is_narrow && self.method == Method::Registers;
        f64::from(self.limits.compute_units) / if shares { 2.0 } else { 1.0 }
    }

    /// A model of the time that a variant takes, or `None` if it would spill.
    fn time(&self, variant: Variant) -> Option<f64> {
        let Variant { rows, tokens, depth, part_rows, buffers, splits, .. } = variant;
        let [rows, tokens, depth, part_rows, splits] =
            [rows, tokens, depth, part_rows, splits].map(f64::from);
        let (product, cores, costs) = (self.product, self.cores(), self.costs());
        let (threads, (loads, sums)) =
            (f64::from(self.threads(variant)), self.loads_and_sums(variant));
        (loads <= if depth > 128.0 { 16.0 } else { 14.0 }
            && sums + 4.0 * loads + 32.0 <= (0.85 * REGISTERS / threads).min(230.0))
        .then_some(())?;

        let (decoded, reread) = self.weight_uses(variant);
        let reads = costs.fragment * (rows * tokens / part_rows + reread);
        let work =
            depth * (rows * tokens + reads + costs.weight * decoded + costs.activation * tokens);
        // Where rows have no whole quads, a thread with two quads of them is slow to store.
        let is_slow =
            self.method == Method::Float && !product.outputs.is_multiple_of(4) && part_rows > 4.0;
        let launch = |outputs: usize, splits: f64| {
            let groups = self.tiles(variant, outputs) as f64 * splits * self.busy_share(variant);
            let each_core = (groups / cores).ceil();
            let waves = (each_core / self.resident(variant)).ceil();
            let steps = product.depth as f64 / splits / depth + 2.0;
            steps * (each_core * work + waves * (costs.latency + costs.alone * work / threads))
                + waves * costs.result * sums * if is_slow && splits == 1.0 { 2.5 } else { 1.0 }
        };
        let whole_rows = self.whole_rows(variant);
        let mut time = launch(whole_rows, 1.0);
        if whole_rows < product.outputs {
            let split_rows = product.outputs - whole_rows;
            let partial_sums = splits * (product.tokens * split_rows * product.matrices) as f64;
            time +=
                launch(split_rows, splits) + costs.merge + costs.partial_sum * partial_sums / cores;
        }
        time *= 1.0 + self.demand(variant).penalty(self.limits);
        // What the model misses: barriers cost more with more threads, and less with two buffers.
        let barriers = 0.08 * distance(threads, 128) + 0.005 / f64::from(buffers);
        let other_depth = if product.depth > 128 { distance(depth, 64) } else { 0.0 };
        Some(time * (1.0 + barriers + costs.other_depth * other_depth))
    }

    /// Those that can run, the most promising for `typical` first.
    pub fn variants(&self, typical: &Product) -> Vec<[u32; 7]> {
        // A convolution's filter gradient has few results, each a sum over every pixel.
        let mut splits = vec![1, 2, 4, 8];
        splits.extend([32, 128].into_iter().filter(|_| self.product.depth > 32_768));
        // In `f32` a tile takes so long that the last wave should be full.
        splits.extend([3, 5, 6, 7, 16].into_iter().filter(|_| self.method == Method::Float));
        let splits = &splits[..];
        let sides = [1, 2, 4, 8, 16].map(|fragments| fragments * self.method.side().unwrap_or(16));
        let tiles: [&[u32]; 7] = match self.method {
            Method::Float => [&sides[1..4], &sides[..4], &[16, 32], &[4, 8], &[4, 8], &[1], splits],
            Method::Integer => {
                [&sides[1..4], &sides[..4], &[64, 128], &[2, 4, 8], &[2, 4, 8, 16], &[1], splits]
            }
            Method::Shared(_) => {
                [&sides[1..], &sides, &[32, 64, 128], &sides[..3], &sides[..3], &[1, 2], splits]
            }
            Method::Registers => {
                [&sides[1..], &sides[..4], &[128, 256], &sides[..3], &sides[..4], &[1, 2], splits]
            }
        };
        let typical = Problem { product: typical, ..*self };
        let runnable = combinations(tiles).filter(|&variant| self.can_run(variant.into()));
        ranked(runnable, |variant| typical.time(variant.into()))
    }
}
