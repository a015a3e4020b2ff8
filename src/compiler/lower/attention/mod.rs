//! Attention: tiles for many queries, on cooperative matrices or in `f32`, else one at a time.

mod panels;
mod problem;

use problem::Problem;

use super::kernel::{Combine, Kernel, splice, subgroup_size};
use super::launch::{Cost, Tunable};
use super::lowerer::Lowerer;
use super::matmul::half_pitch;
use super::occupancy::{Demand, prefetches};
use super::operand;
use super::recipe::wgsl;
use super::reuse::{Activations, Order};
use super::variant::{combinations, distance, ranked};
use crate::compiler::fused::Node;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::expr::Expr;
use crate::graph::ir::{Operand, Role};
use crate::graph::prim::Op;
use crate::options::Precision;

/// So few queries may well belong to different sequences, which a tile would take one
/// after another; and a few tiles cannot fill a device.
const FEW_QUERIES: usize = 64;
/// With fewer in each batch, most of a tile would be idle.
const LEAST_TILE_QUERIES: usize = 16;
/// The workgroup that merges the splits of a range reads them all.
const MAX_SPLITS: u32 = 32;

impl Problem<'_> {
    fn suits_tiles(&self) -> bool {
        self.batches * self.queries > FEW_QUERIES && self.queries >= LEAST_TILE_QUERIES
    }

    /// Whether few queries must share their keys, and are enough that reading those once for each
    /// query takes longer than a few tiles do.
    fn has_few_queries_on_many_keys(&self) -> bool {
        let is_bounded =
            matches!(self.node.op.core, Some(Op::Attention(it)) if it.max_keys.is_some());
        (is_bounded || !self.node.has(Role::Ranges))
            && self.cells < 2 * self.expected_keys
            && self.expected_keys >= 1024
            && self.queries >= LEAST_TILE_QUERIES
            && self.rows() >= 4 * self.limits.compute_units as usize
    }

    fn tile_shared_bytes(&self, side: u32, [subgroups, keys]: [u32; 2]) -> u32 {
        let cache_tiles = keys * (2 * (self.key_len + self.value_len) + 32);
        let patch_columns = if self.limits.known_matrix_layout { side } else { keys };
        cache_tiles + subgroups * side * (4 * patch_columns + 16) + 256
    }

    fn tile_demand(&self, side: u32, [subgroups, keys]: [u32; 2], slices: u32) -> Demand {
        let (lanes, len) = (subgroup_size(self.limits), self.key_len + self.value_len);
        let threads = subgroups * lanes;
        let scores = side * keys / lanes * if self.node.has(Role::Mask) { 2 } else { 1 };
        let each_load = if self.node[Role::Keys].dtype.is_quantized() { 12 } else { 4 };
        let in_flight = (keys * len / 8).div_ceil(threads) * each_load;
        let registers = side * len / slices / lanes + scores + in_flight + 40;
        Demand { threads, registers, shared_bytes: self.tile_shared_bytes(side, [subgroups, keys]) }
    }

    /// The subgroups that share a row of the tile: the fewest that leave the core busy.
    fn slices(&self, side: u32) -> u32 {
        let Some(core) = self.limits.core.filter(|_| !self.limits.known_matrix_layout) else {
            return 1;
        };
        let is_even = |slices: &u32| (self.key_len | self.value_len).is_multiple_of(slices * side);
        let excess = |&slices: &u32| {
            self.tile_demand(side, [8, 16], slices).registers.saturating_sub(core.registers_of(1))
        };
        [1, 2, 4].into_iter().filter(is_even).min_by_key(excess).unwrap_or(1)
    }

    /// Of `[subgroups, keys]`: how far a tile is from the best, or `None` if it cannot run.
    fn tile_penalty(&self, side: u32, [subgroups, keys]: [u32; 2]) -> Option<f64> {
        let subgroup = subgroup_size(self.limits);
        let row_lanes = if self.limits.known_matrix_layout { 4 } else { subgroup / side };
        let slices = self.slices(side);
        let demand = self.tile_demand(side, [subgroups, keys], slices);
        let can_run = row_lanes >= 1
            && subgroups >= slices
            && !demand.spills(self.limits)
            && keys >= side.max(8 * row_lanes)
            && self.tiles_lie_in_pages(keys)
            && self.key_len.is_multiple_of(side.max(4 * row_lanes))
            && self.value_len.is_multiple_of(side)
            && subgroups * subgroup <= self.limits.max_workgroup_size
            && self.tile_shared_bytes(side, [subgroups, keys]) <= self.limits.max_shared_bytes;
        let tiles = self.rows() as f64 / f64::from(subgroups * side) * f64::from(slices);
        let cores = self.limits.compute_units;
        let starved = (2.0 * f64::from(cores) / tiles).log2().max(0.0);
        // Without scores in shared memory, a tile can be larger. That pays over many keys.
        let is_long = self.limits.known_matrix_layout && self.expected_keys >= 2048;
        // With a mask or a table of pages, four subgroups were measured to be faster than eight.
        let is_plain = !self.node.has(Role::Mask) && self.pool.is_none();
        let best_subgroups =
            if is_long && is_plain && self.rows() >= 96 * cores as usize { 8 } else { 4 };
        let best_keys = if is_long { 64 } else { 32 };
        can_run.then(|| {
            distance(subgroups, best_subgroups * slices)
                + distance(keys, best_keys)
                + 0.5 * starved
                + 2.0 * demand.penalty(self.limits)
        })
    }

    /// The lanes that share a key: eight elements each, as far as a subgroup reaches.
    fn lanes(&self) -> u32 {
        let octets = self.key_len.max(self.value_len).div_ceil(8).next_power_of_two();
        // Long heads need more lanes to fit in registers, even where summing them is slow.
        let most_each = if prefetches(self.limits) { 4 } else { 2 };
        octets.min(subgroup_size(self.limits).max(4)).max(octets / most_each).min(128)
    }

    /// Every lane holds a whole block of a quantized cache, which takes twice the registers.
    fn loads_late(&self) -> bool {
        !prefetches(self.limits) && self.node[Role::Keys].dtype != DType::F16
    }

    fn vector_shared_bytes(&self, threads: u32, heads: u32) -> u32 {
        threads / self.lanes() * (32 + heads * 16 * self.value_len.div_ceil(4)) + 4 * threads + 64
    }

    /// Of `[threads, heads, ahead]`: how far a shape is from the best, or `None` if it cannot run.
    fn vector_penalty(&self, [threads, heads, ahead]: [u32; 3]) -> Option<f64> {
        let (limits, lanes) = (self.limits, self.lanes());
        let octets = (self.key_len + self.value_len).div_ceil(16 * lanes);
        let can_run = (subgroup_size(limits).max(lanes)..=limits.max_workgroup_size)
            .contains(&threads)
            && self.group_heads.is_multiple_of(heads as usize)
            && self.vector_shared_bytes(threads, heads) <= limits.max_shared_bytes;
        // Many queries fill the device anyway, and smaller workgroups have less to merge.
        let is_full = self.rows() >= limits.compute_units as usize;
        let best_threads = if is_full { 128 } else { 256 };
        let crowded = f64::from(octets * (heads + ahead) * threads.max(256)) / 2048.0;
        let each_load = if self.node[Role::Keys].dtype == DType::F16 { 10 } else { 16 };
        let registers = octets * (16 * heads + each_load * ahead) + 6 * (heads + ahead) + 44;
        can_run.then(|| {
            let shared_bytes = self.vector_shared_bytes(threads, heads);
            Demand { threads, registers, shared_bytes }.penalty(limits)
                + distance(threads, best_threads)
                + distance(heads, 2)
                + distance(ahead, 2)
                + 4.0 * crowded.log2().max(0.0)
        })
    }
}

/// What a cache's elements are divided by to fit in f16, if matrices can take its type. A block's
/// scale is an f16 itself, so the division rounds no more than storing that scale did.
fn headroom(dtype: DType) -> Option<u32> {
    match dtype {
        DType::F16 => Some(1),
        DType::Q4_0 | DType::Q4_1 => Some(16),
        DType::Q5_0 | DType::Q5_1 => Some(32),
        DType::Q8_0 | DType::IQ4_NL => Some(128),
        _ => None,
    }
}

impl Kernel<'_> {
    /// Defines `merge_splits`. With `parts` but no `arrivals`, a second dispatch merges them.
    fn merge_splits(&mut self, parts: Option<&Operand>, arrivals: Option<&Operand>) {
        let Some(parts) = parts else {
            return splice!(self, "fn merge_splits(job: u32, split: u32, busy_splits: u32) {{}}");
        };
        self.include(wgsl!("attention/splits"));
        if let Some(arrivals) = arrivals {
            self.count_arrivals(parts, arrivals);
        } else {
            self.bind_scratch("PARTS_BINDING", parts);
            splice!(
                self,
                "fn arrives_last(job: u32, count: u32) -> bool {{ return ONLY_MERGES; }}"
            );
        }
    }

    /// Includes `spans.wgsl`.
    fn find_spans(&mut self, threads: u32) {
        self.include(wgsl!("attention/spans"));
        self.team("group_min", threads, Combine::Min, "u32");
        self.team("group_max", threads, Combine::Max, "u32");
    }
}

impl Lowerer<'_> {
    pub(super) fn attention(&mut self, node: &Node) -> Result<()> {
        let problem = Problem::new(node, self.limits);
        if problem.suits_tiles()
            && (self.cooperative_attention(&problem)? || self.float_tile_attention(&problem)?)
        {
            return Ok(());
        }
        if problem.has_few_queries_on_many_keys() && self.cooperative_attention(&problem)? {
            return Ok(());
        }
        self.vector_attention(&problem, None)
    }

    /// What the next product will stage, if `vector.wgsl` can do that for it. Means of `F16` values
    /// need no scaling, unless a sink takes nearly all the weight.
    pub(super) fn staged_by_attention(&self, node: &Node) -> Option<(Activations, Order)> {
        let Some(Op::Attention(_)) = node.op.core else { return None };
        let (problem, (activations, order)) =
            (Problem::new(node, self.limits), self.staged_next(node)?);
        let can_stage = !problem.suits_tiles()
            && !problem.has_few_queries_on_many_keys()
            && node[Role::Values].dtype == DType::F16
            && !node.has(Role::Sinks)
            && node.op.epilogue == Expr::result()
            && activations.norm.is_none()
            && activations.gain.is_none()
            && problem.value_len.is_multiple_of(4)
            && half_pitch(activations.depth) == activations.depth
            // Splitting the keys takes two bindings, and so does staging.
            && node.inputs.len() + 4 <= self.limits.max_bindings as usize;
        can_stage.then_some((activations, order))
    }

    pub(super) fn attend_and_stage(
        &mut self,
        node: &Node,
        activations: Activations,
        order: Order,
    ) -> Result<()> {
        let staged = self.room_for_halves(&activations);
        if let Some(recording) = self.repeat_or_record(order.name(), node, [&staged.0, &staged.1]) {
            self.vector_attention(&Problem::new(node, self.limits), Some((&staged, order)))?;
            self.keep(recording);
        }
        self.preparations.halves.insert((activations, order), staged);
        Ok(())
    }

    /// Launches `tile.wgsl` if the device and the operands suit it. Returns whether they do.
    fn cooperative_attention(&mut self, problem: &Problem<'_>) -> Result<bool> {
        let headrooms = [Role::Keys, Role::Values].map(|role| headroom(problem.node[role].dtype));
        let may_round = self.options.precision != Precision::Exact;
        // On composed matrices, Intel's compiler spills this kernel even for heads of 32.
        let is_native = self.limits.matrix_block.is_none();
        let (Some(side), [Some(of_keys), Some(of_values)]) =
            (self.limits.coopmat.filter(|_| may_round && is_native), headrooms)
        else {
            return Ok(false);
        };
        let key = format!("attention/tile {}", problem.describe());
        let tiles = combinations([&[2, 4, 8], &[16, 32, 64]]);
        let variants = || ranked(tiles, |tile| problem.tile_penalty(side, tile));
        let Some(([subgroups, keys], tunable)) = self.choose(key, ["subgroups", "keys"], variants)
        else {
            return Ok(false);
        };

        let threads = subgroups * subgroup_size(self.limits);
        let mut kernel = Kernel::new(self, wgsl!("attention/tile"), threads);
        kernel
            .assume_shared_bytes(problem.tile_shared_bytes(side, [subgroups, keys]))
            .tunable(tunable);
        kernel.use_coopmat(side);
        if self.limits.known_matrix_layout {
            kernel.include(wgsl!("common/known_layout"));
            kernel.include(wgsl!("attention/scores_in_registers"));
        } else {
            kernel.include(wgsl!("attention/scores_in_patches"));
        }
        let slices = problem.slices(side);
        kernel.size("SLICES", slices).size("TILE_KEYS", keys).find_spans(threads);
        kernel.include(wgsl!("attention/tile_mask")).team(
            "group_any",
            threads,
            Combine::Any,
            "u32",
        );
        kernel.include(wgsl!("attention/tile_non_finite"));
        for (name, headroom) in [("keys", of_keys), ("values", of_values)] {
            splice!(kernel, "const {name}_HEADROOM = {headroom}f;");
            if headroom > 1 {
                kernel.instantiate(wgsl!("attention/block_halves"), name);
            }
        }
        problem.read_queries_and_cache(&mut kernel)?;
        problem.declare(&mut kernel)?;
        let tile_rows = (subgroups / slices * side) as usize;
        let groups = problem.batches * problem.key_heads * problem.pairs().div_ceil(tile_rows);
        let draft = kernel.finish(groups, problem.cost(tile_rows));
        self.launch(problem.node, draft).map(|()| true)
    }

    fn vector_attention(
        &mut self,
        problem: &Problem<'_>,
        staged: Option<(&(Operand, Operand), Order)>,
    ) -> Result<()> {
        let (node, limits, lanes) = (problem.node, self.limits, problem.lanes());
        let key = format!("attention/vector {}", problem.describe());
        let shapes = combinations([&[32, 64, 128, 256, 512], &[1, 2, 3, 4], &[1, 2, 4, 8]]);
        let variants = || ranked(shapes, |shape| problem.vector_penalty(shape));
        let too_long = || {
            Error::Unsupported(format!(
                "attention at {}: heads of {} elements do not fit this device's shared memory",
                node.location, problem.value_len
            ))
        };
        let ([threads, heads, ahead], tunable) =
            self.choose(key, ["threads", "heads", "ahead"], variants).ok_or_else(too_long)?;

        // Splitting costs a round trip through memory, which a short range does not repay.
        const LEAST_SPLIT_KEYS: u32 = 128;
        let round_keys = threads / lanes * ahead;
        let jobs = problem.rows() / heads as usize;
        let wanted = (2 * limits.compute_units as usize / jobs)
            .min(problem.expected_keys / LEAST_SPLIT_KEYS as usize);
        let splits = wanted.clamp(1, MAX_SPLITS as usize);
        let part_len = 4 * (problem.value_len.div_ceil(4) as usize + 1);
        let parts = (splits > 1 && node.inputs.len() + 2 <= limits.max_bindings as usize)
            .then(|| self.scratch(DType::F32, [problem.rows(), splits, part_len]))
            .filter(|parts| operand::fits(parts, limits));
        let splits = if parts.is_some() { splits } else { 1 };
        let arrivals = (splits > 1 && limits.device_fences).then(|| self.counters(jobs));

        let launches = if splits > 1 && arrivals.is_none() { &[false, true][..] } else { &[false] };
        for &only_merges in launches {
            let mut kernel = Kernel::new(self, wgsl!("attention/vector"), threads);
            kernel.assume_shared_bytes(problem.vector_shared_bytes(threads, heads));
            kernel.tunable(Tunable { is_follow_up: only_merges, ..tunable.clone() });
            kernel.size("LANES", lanes).size("HEADS", heads).size("AHEAD", ahead);
            splice!(kernel, "const LOADS_LATE = {};", problem.loads_late());
            kernel.set("SPLITS", splits).set("LEAST_ROUNDS", LEAST_SPLIT_KEYS.div_ceil(round_keys));
            kernel.set("ONLY_MERGES", only_merges).team("lanes_sum", lanes, Combine::Sum, "f32");
            problem.read_queries_and_cache(&mut kernel)?;
            problem.declare(&mut kernel)?;
            kernel.merge_splits(parts.as_ref(), arrivals.as_ref());
            kernel.stage_results(staged);
            let draft = match only_merges {
                false => kernel.finish(jobs * splits, problem.cost(heads as usize)),
                true => {
                    let numbers = (problem.rows() * splits * part_len) as f64;
                    kernel.finish(jobs, Cost { flops: 2.0 * numbers, bytes: 4.0 * numbers })
                }
            };
            self.launch(node, draft)?;
        }
        Ok(())
    }
}
