//! Attention: tiles for many queries, on cooperative matrices or in `f32`, else one at a time.

mod panels;

use super::expression::Results;
use super::kernel::{Combine, Kernel, splice, subgroup_size, wgsl};
use super::operand::{self, device_bytes};
use super::variant::{combinations, distance, ranked};
use super::{Cost, Lowerer};
use crate::compiler::fused::Node;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::expr::Real;
use crate::graph::ir::Role;
use crate::graph::prim::{Attention, AttentionGradient, Op, Scoring, Slopes};
use crate::limits::Limits;
use crate::options::Precision;

/// Up to here the queries may well belong to different sequences, which a tile would take one
/// after another; and a few tiles cannot fill a device.
const FEW_QUERIES: usize = 64;
/// With fewer in each batch, most of a tile would be idle.
const LEAST_TILE_QUERIES: usize = 16;
/// The workgroup that merges the splits of a range reads them all.
const MAX_SPLITS: u32 = 32;

struct Problem<'a> {
    node: &'a Node,
    limits: &'a Limits,
    batches: usize,
    queries: usize,
    cells: usize,
    key_heads: usize,
    group_heads: usize,
    key_len: u32,
    value_len: u32,
}

impl<'a> Problem<'a> {
    fn new(node: &'a Node, limits: &'a Limits) -> Self {
        let [[queries, heads, key_len], [cells, key_heads, _], [.., value_len]] =
            [Role::Query, Role::Keys, Role::Values].map(|role| node[role].shape().last_axes());
        Self {
            node,
            limits,
            batches: node[Role::Query].shape().rows() / (queries * heads),
            queries,
            cells,
            key_heads,
            group_heads: heads / key_heads,
            key_len: key_len as u32,
            value_len: value_len as u32,
        }
    }

    /// The rows of the queries that read one key head.
    fn pairs(&self) -> usize {
        self.queries * self.group_heads
    }

    fn rows(&self) -> usize {
        self.batches * self.key_heads * self.pairs()
    }

    /// In a row of an operand.
    fn octets(&self, role: Role) -> u64 {
        self.node[role].shape().row_len().div_ceil(8) as u64
    }

    /// Names the problem in a key of `Tuning`.
    fn describe(&self) -> String {
        let Self { batches, queries, key_heads, group_heads, key_len, value_len, .. } = self;
        let (keys, values) = (self.node[Role::Keys].dtype, self.node[Role::Values].dtype);
        let batches = if *batches > 1 { format!("{batches}x") } else { String::new() };
        let masked = if self.node.has(Role::Mask) { " masked" } else { "" };
        format!(
            "{keys}x{key_len} {values}x{value_len} heads={key_heads}x{group_heads} \
             queries={batches}{queries}{masked}"
        )
    }

    /// `rows_per_pass` rows share one reading of a key head.
    fn cost(&self, rows_per_pass: usize) -> Cost {
        let cache = device_bytes(&self.node[Role::Keys]) + device_bytes(&self.node[Role::Values]);
        let passes = self.pairs().div_ceil(rows_per_pass);
        let row_len = f64::from(self.key_len + self.value_len);
        Cost {
            flops: 2.0 * self.rows() as f64 * self.cells as f64 * row_len,
            bytes: passes as f64 * cache,
        }
    }

    /// The operands as the kernels that keep their queries in registers read them.
    fn read_queries_and_cache(&self, kernel: &mut Kernel<'_>) -> Result<()> {
        kernel.size("KEY_LEN", self.key_len).size("VALUE_LEN", self.value_len);
        kernel.read_rows("query", &self.node[Role::Query], self.key_len as usize)?;
        kernel.read_matrices(&[("keys", &self.node[Role::Keys])])?;
        kernel.read_matrices(&[("values", &self.node[Role::Values])])?;
        Ok(())
    }

    /// Includes `problem.wgsl` with its constants and operands, and the destinations.
    fn declare(&self, kernel: &mut Kernel<'_>) -> Result<()> {
        let node = self.node;
        let Some(
            Op::Attention(Attention { scoring, .. })
            | Op::AttentionGradient(AttentionGradient { scoring, .. }),
        ) = node.op.core
        else {
            unreachable!("not attention")
        };
        let Scoring { scale, soft_cap, slopes } = scoring;
        kernel.include(wgsl!("attention/problem"));
        kernel.set("BATCHES", self.batches).set("QUERIES", self.queries).set("CELLS", self.cells);
        kernel.set("KEY_HEADS", self.key_heads).set("GROUP_HEADS", self.group_heads);
        kernel.set("SCALE", scale.get()).set("SOFT_CAP", soft_cap.map_or(0.0, Real::get));
        kernel.set("MAX_BIAS", slopes.map_or(0.0, |slopes| slopes.max_bias.get()));
        kernel.set("STEEP_HEADS", slopes.map_or(1, Slopes::steep_heads));
        kernel.set("FIRST_HEAD", slopes.map_or(0, |slopes| slopes.first_head));
        kernel.set("MASKED", node.has(Role::Mask));
        kernel.read_or("mask", node.input(Role::Mask), self.cells, ("f32", "0.0"))?;
        kernel.read_or(
            "ranges",
            node.input(Role::Ranges),
            2,
            ("i32", "i32(index % 2u * CELLS)"),
        )?;
        kernel.read_or(
            "sinks",
            node.input(Role::Sinks),
            1,
            ("f32", "from_bits(MINUS_INFINITY_BITS)"),
        )?;
        match node.input(Role::SecondDestination) {
            Some(statistics) => _ = kernel.write("second_destination", statistics),
            None => splice!(kernel, "fn second_destination_store(index: u32, value: f32) {{}}"),
        }
        kernel.emit(node, Results::floats(1), node.output().shape.row_len())?;
        Ok(())
    }

    /// Of `[subgroups, keys]`: how far a tile is from the best, or `None` if it cannot run.
    fn tile_penalty(&self, side: u32, [subgroups, keys]: [u32; 2]) -> Option<f64> {
        let subgroup = subgroup_size(self.limits);
        let row_lanes = subgroup / side;
        let cache_tiles = keys * (2 * (self.key_len + self.value_len) + 32);
        let shared_bytes = cache_tiles + subgroups * side * (4 * keys + 16) + 256;
        let can_run = row_lanes >= 1
            && keys >= side.max(8 * row_lanes)
            // One word tells which keys of a tile a mask shows.
            && (keys <= u32::BITS || !self.node.has(Role::Mask))
            && self.key_len.is_multiple_of(side.max(4 * row_lanes))
            && self.value_len.is_multiple_of(side)
            && subgroups * subgroup <= self.limits.max_workgroup_size
            && shared_bytes <= self.limits.max_shared_bytes;
        let tiles = self.rows() as f64 / f64::from(subgroups * side);
        let starved = (2.0 * f64::from(self.limits.compute_units) / tiles).log2().max(0.0);
        can_run.then(|| distance(subgroups, 4) + distance(keys, 32) + 0.5 * starved)
    }

    /// The lanes that share a key: eight elements each, as far as a subgroup reaches.
    fn lanes(&self) -> u32 {
        let octets = self.key_len.max(self.value_len).div_ceil(8).next_power_of_two();
        // Long heads need more lanes to fit in registers, even where summing them is slow.
        octets.min(subgroup_size(self.limits).max(4)).max(octets / 4).min(128)
    }

    /// Of `[threads, heads, ahead]`, likewise.
    fn vector_penalty(&self, [threads, heads, ahead]: [u32; 3]) -> Option<f64> {
        let (limits, lanes) = (self.limits, self.lanes());
        let teams = threads / lanes;
        let shared_bytes =
            teams * (32 + heads * 16 * self.value_len.div_ceil(4)) + 4 * threads + 64;
        let octets = (self.key_len + self.value_len).div_ceil(16 * lanes);
        let can_run = (subgroup_size(limits).max(lanes)..=limits.max_workgroup_size)
            .contains(&threads)
            && self.group_heads.is_multiple_of(heads as usize)
            && shared_bytes <= limits.max_shared_bytes;
        // Many queries fill the device anyway, and smaller workgroups have less to merge.
        let is_full = self.rows() >= limits.compute_units as usize;
        let best_threads = if is_full { 128 } else { 256 };
        let crowded = f64::from(octets * (heads + ahead) * threads.max(256)) / 2048.0;
        can_run.then(|| {
            distance(threads, best_threads)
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
        let suits_tiles = problem.batches * problem.queries > FEW_QUERIES
            && problem.queries >= LEAST_TILE_QUERIES;
        if suits_tiles
            && (self.cooperative_attention(&problem)? || self.float_tile_attention(&problem)?)
        {
            return Ok(());
        }
        self.vector_attention(&problem)
    }

    /// Returns whether it did.
    fn cooperative_attention(&mut self, problem: &Problem<'_>) -> Result<bool> {
        let headrooms = [Role::Keys, Role::Values].map(|role| headroom(problem.node[role].dtype));
        let may_round = self.options.precision != Precision::Exact;
        let (Some(side), [Some(of_keys), Some(of_values)]) =
            (self.limits.coopmat.filter(|_| may_round), headrooms)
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
        kernel.tunable(tunable);
        kernel.use_coopmat(side);
        kernel.size("TILE_KEYS", keys).find_spans(threads);
        kernel.include(wgsl!("attention/tile_mask")).team("group_or", threads, Combine::Or, "u32");
        kernel.include(wgsl!("attention/tile_non_finite"));
        for (name, headroom) in [("keys", of_keys), ("values", of_values)] {
            splice!(kernel, "const {name}_HEADROOM = {headroom}f;");
            if headroom > 1 {
                kernel.instantiate(wgsl!("attention/block_halves"), name);
            }
        }
        problem.read_queries_and_cache(&mut kernel)?;
        problem.declare(&mut kernel)?;
        let tile_rows = (subgroups * side) as usize;
        let groups = problem.batches * problem.key_heads * problem.pairs().div_ceil(tile_rows);
        let draft = kernel.finish(groups, problem.cost(tile_rows));
        self.launch(problem.node, draft).map(|()| true)
    }

    fn vector_attention(&mut self, problem: &Problem<'_>) -> Result<()> {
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
            .min(problem.cells / LEAST_SPLIT_KEYS as usize);
        let splits = wanted.clamp(1, MAX_SPLITS as usize);
        let part_len = 4 * (problem.value_len.div_ceil(4) as usize + 1);
        let scratch = (splits > 1 && node.inputs.len() + 2 <= limits.max_bindings as usize)
            .then(|| {
                (self.scratch(DType::F32, [problem.rows(), splits, part_len]), self.counters(jobs))
            })
            .filter(|(parts, _)| operand::fits(parts, limits));
        let splits = if scratch.is_some() { splits } else { 1 };

        let mut kernel = Kernel::new(self, wgsl!("attention/vector"), threads);
        kernel.tunable(tunable);
        kernel.size("LANES", lanes).size("HEADS", heads).size("AHEAD", ahead);
        kernel.set("SPLITS", splits).set("LEAST_ROUNDS", LEAST_SPLIT_KEYS.div_ceil(round_keys));
        kernel.team("lanes_sum", lanes, Combine::Sum, "f32");
        problem.read_queries_and_cache(&mut kernel)?;
        problem.declare(&mut kernel)?;
        if let Some((parts, arrivals)) = &scratch {
            kernel.include(wgsl!("attention/splits"));
            kernel.bind_scratch("PARTS_BINDING", parts).bind_scratch("ARRIVALS_BINDING", arrivals);
        } else {
            splice!(kernel, "fn merge_splits(job: u32, split: u32, busy_splits: u32) {{}}");
        }
        let draft = kernel.finish(jobs * splits, problem.cost(heads as usize));
        self.launch(node, draft)
    }
}
