//! Matrix times a few vectors.

use super::product::Product;
use crate::compiler::fused::{HeadRope, Node, Score};
use crate::compiler::lower::formats::has_one_scale;
use crate::compiler::lower::kernel::{Combine, Kernel, splice, subgroup_size};
use crate::compiler::lower::lowerer::Lowerer;
use crate::compiler::lower::occupancy::Demand;
use crate::compiler::lower::operand::run_len;
use crate::compiler::lower::recipe::wgsl;
use crate::compiler::lower::variant::{combinations, distance, ranked};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::ir::{Operand, Role, Value};
use crate::graph::layout::Layout;
use crate::graph::prim::{Leaf, Op, TopK};
use crate::limits::Limits;
use crate::options::Options;

/// The most tokens that share one pass over the weights.
const MAX_TOKENS: usize = 4;
const MAX_PANEL_STEPS: u32 = 16;
/// The most experts of a token among which a workgroup finds its own.
const MAX_OWN_RANKS: usize = 16;
/// And the most scores: four for each thread of the smallest workgroup.
const MAX_OWN_SCORES: usize = 512;

/// A product as `vector.wgsl` sees it on one device.
struct Problem<'a> {
    product: &'a Product,
    limits: &'a Limits,
    /// Whether activations are rounded to 16 bits, for packed dot products.
    is_integer: bool,
    /// Tokens in a workgroup.
    tokens: u32,
    /// Runs in the rows of all slots, end to end.
    runs: u32,
}

#[derive(Clone, Copy)]
struct Variant {
    threads: u32,
    lanes: u32,
    rows: u32,
    ahead: u32,
}

impl From<[u32; 4]> for Variant {
    fn from([threads, lanes, rows, ahead]: [u32; 4]) -> Self {
        Self { threads, lanes, rows, ahead }
    }
}

impl Variant {
    const FIELDS: [&str; 4] = ["threads", "lanes", "rows", "ahead"];
    const CHOICES: [&[u32]; 4] =
        [&[128, 256, 512, 1024], &[4, 8, 16, 32, 64, 128, 256], &[1, 2, 4], &[1, 2, 4]];

    fn group_rows(self) -> u32 {
        self.threads / self.lanes * self.rows
    }
}

impl<'a> Problem<'a> {
    fn new(product: &'a Product, limits: &'a Limits, options: &Options) -> Self {
        let passes = product.batch_tokens.div_ceil(MAX_TOKENS);
        let mut problem = Self {
            product,
            limits,
            is_integer: product.may_use_bytes(limits, options) && limits.subgroup_size.is_some(),
            tokens: product.batch_tokens.div_ceil(passes) as u32,
            runs: (product.slots * product.depth.div_ceil(run_len(product.dtype))) as u32,
        };
        if problem.tokens > 1
            && product.has_size_classes(options)
            && !options.tuning.0.contains_key(&problem.key())
        {
            problem.tokens = MAX_TOKENS as u32;
        }
        problem
    }

    /// Names the problem in `Tuning`. `int8` is the type of the dot products.
    fn key(&self) -> String {
        let numbers = if self.is_integer { "int8" } else { "f32" };
        format!("matmul/vector {numbers} {}", self.product.describe())
    }

    /// How many times a whole matrix is read.
    fn passes(&self) -> usize {
        let Product { tokens, batch_tokens, .. } = *self.product;
        tokens / batch_tokens * batch_tokens.div_ceil(self.tokens as usize)
    }

    fn groups(&self, variant: Variant) -> usize {
        self.passes() * self.product.outputs.div_ceil(variant.group_rows() as usize)
    }

    /// With this many runs of activations staged.
    fn shared_bytes(&self, variant: Variant, panel_runs: u32) -> u32 {
        let subgroup = subgroup_size(self.limits);
        let sums = self.tokens
            * self.product.matrices as u32
            * variant.group_rows()
            * variant.lanes.div_ceil(subgroup);
        let reductions = 4 * (sums + (1 + self.tokens) * variant.threads / subgroup) + 64;
        let may_rank = self.product.has_experts && self.product.slots == 1;
        let ranking = if may_rank { MAX_OWN_SCORES + 20 * MAX_OWN_RANKS } else { 0 };
        // The arrays are padded by up to four runs.
        reductions + ranking as u32 + (panel_runs + 4) * self.run_bytes()
    }

    fn run_bytes(&self) -> u32 {
        self.tokens * if self.is_integer { 80 } else { 4 * run_len(self.product.dtype) as u32 }
    }

    /// The runs of activations that are staged at a time, if even one step's fit.
    fn panel_runs(&self, variant: Variant) -> Option<u32> {
        let Variant { lanes, ahead, .. } = variant;
        let spare_bytes =
            self.limits.max_shared_bytes.checked_sub(self.shared_bytes(variant, 0))?;
        let room = spare_bytes / self.run_bytes();
        // A panel's code is unrolled, and Mesa's compilers keep each step's addresses in registers.
        let most_steps = MAX_PANEL_STEPS / if self.limits.core.is_some() { 2 } else { 1 };
        let room = room.min((most_steps / self.tokens).max(ahead) * lanes);
        let whole = self.runs.next_multiple_of(lanes);
        if whole <= room {
            return Some(whole);
        }
        let stride = lanes * ahead;
        let panels = whole.div_ceil((room >= stride).then_some(room / stride * stride)?);
        Some(whole.div_ceil(panels).next_multiple_of(stride))
    }

    /// Whether the workgroup's rows hold what rope combines.
    fn keeps_heads_together(&self, variant: Variant) -> bool {
        let rows = variant.group_rows() as usize;
        self.product.rope.is_none_or(|HeadRope { head_len, .. }| {
            match self.product.has_whole_heads() {
                true => rows == head_len,
                false => rows.is_multiple_of(2) && head_len.is_multiple_of(2),
            }
        })
    }

    /// How far a variant is from the shape that serves best, or `None` if it cannot run.
    fn penalty(&self, variant: Variant) -> Option<f64> {
        let Variant { threads, lanes, rows, ahead } = variant;
        let limits = self.limits;
        let steps = self.runs.div_ceil(lanes);
        let loads = rows * ahead * self.product.matrices as u32;
        let can_run = (subgroup_size(limits).max(lanes)..=limits.max_workgroup_size)
            .contains(&threads)
            && rows * self.tokens <= lanes
            && ahead <= steps
            && loads <= if threads > 512 { 4 } else { 8 }
            && self.keeps_heads_together(variant);
        can_run.then_some(())?;
        let demand = self.demand(variant, self.panel_runs(variant)?);

        let best = self.ideal();
        // The parts of a norm are added up in a row, one for each subgroup.
        let most_threads = limits.core.map_or(u32::MAX, |_| 32 * subgroup_size(limits).max(8));
        let idle_lanes = f64::from(steps * lanes) / f64::from(self.runs);
        Some(
            4.0 * idle_lanes.log2()
                + distance(lanes, best.lanes)
                + distance(threads, best.threads.min(most_threads))
                + distance(rows, best.rows)
                + 0.5 * distance(ahead, best.ahead)
                + demand.penalty(limits),
        )
    }

    fn demand(&self, variant: Variant, panel_runs: u32) -> Demand {
        let Variant { threads, lanes, rows, ahead } = variant;
        let lane_rows = rows * self.product.matrices as u32;
        let packed = self.product.dtype.bytes(256) * run_len(self.product.dtype) / 1024 + 2;
        let each_row = ahead * packed as u32 + self.tokens + 12;
        let addresses =
            if panel_runs < self.runs { panel_runs / lanes * (4 + 2 * lane_rows) } else { 0 };
        let registers = lane_rows * each_row + 6 * self.tokens + addresses + 40;
        Demand { threads, registers, shared_bytes: self.shared_bytes(variant, panel_runs) }
    }

    /// The shape that serves best where nothing constrains it.
    fn ideal(&self) -> Variant {
        let subgroup = subgroup_size(self.limits);
        // One wave of threads keeps enough loads in flight. Beyond that, fewer lanes for each row
        // put more rows in a workgroup, which then stages the activations for more of them.
        let wave = self.limits.compute_units as usize * 1024;
        let all_rows = self.passes() * self.product.outputs;
        let to_fill = (wave / all_rows).clamp(1, 256) as u32;
        let (fewest, most) = if subgroup == 1 { (8, 16) } else { (16, 2 * subgroup.max(32)) };
        let lanes = 1 << to_fill.min(self.runs / 2).clamp(fewest, most).ilog2();
        let row_len = self.runs as usize * run_len(self.product.dtype);
        let is_long = row_len > 4096;
        let is_single = self.product.matrices == 1;
        let is_tall = is_single && all_rows * lanes as usize >= 3 * wave;
        // Each read of the activations should serve more rows where there are more of them.
        let has_two_rows = is_tall || is_single && self.tokens > 2 && to_fill <= 32;
        // F32 is all loads, two for each run. Staging matters little, and an even spread much.
        if self.product.dtype == DType::F32 && is_long && self.tokens == 1 && !is_tall {
            return Variant { threads: 512, lanes: most, rows: 1, ahead: 2 };
        }
        // The next two shapes have been timed only on NVIDIA's GPUs.
        if self.tokens == 1 && subgroup == 32 && self.limits.core.is_none() {
            match self.product.dtype {
                // A router has so few rows that each needs many lanes.
                DType::F32 if is_single && to_fill >= 128 && self.runs >= 256 => {
                    return Variant { threads: 256, lanes: 128, rows: 1, ahead: 2 };
                }
                // With several small workgroups in a core, one's loads go on while another stages.
                DType::F16 | DType::BF16 if row_len >= 4096 => {
                    let lanes = if is_long { 32 } else { 64 };
                    return Variant { threads: 256, lanes, rows: 1, ahead: 2 };
                }
                _ => {}
            }
        }
        let lanes =
            if is_tall { 1 << (self.runs / 4).clamp(fewest, 2 * fewest).ilog2() } else { lanes };
        if self.is_integer && self.tokens == 1 {
            return self.ideal_for_one_token(lanes, is_tall);
        }
        Variant {
            threads: if is_long && !has_two_rows || self.product.has_whole_heads() {
                1024
            } else {
                512
            },
            lanes,
            rows: if has_two_rows { 2 } else { 1 },
            ahead: match self.tokens {
                1 if is_single && self.runs >= 8 * lanes && to_fill >= fewest => 4,
                2.. if is_single => 1,
                _ => 2,
            },
        }
    }

    /// The same for the integer products of decoding, where registers decide how many workgroups a
    /// core holds.
    fn ideal_for_one_token(&self, lanes: u32, is_tall: bool) -> Variant {
        if let Some(rope) = self.product.rope.filter(|_| self.product.has_whole_heads()) {
            let lanes = 1 << (self.runs / 4).clamp(8, 16).ilog2();
            return Variant { threads: rope.head_len as u32 / 2 * lanes, lanes, rows: 2, ahead: 2 };
        }
        // A thread for each octet stages a row in one round.
        let threads = (4 * self.runs).next_power_of_two();
        let threads = threads.clamp(256, if is_tall { 512 } else { 1024 });
        // Q4_0 needs the fewest registers, so smaller workgroups, which spread more evenly, gain.
        if self.product.dtype == DType::Q4_0 && threads == 512 {
            return Variant { threads: 256, lanes: lanes.max(32), rows: 1, ahead: 2 };
        }
        Variant { threads, lanes, rows: 1, ahead: 2 }
    }

    fn variants(&self) -> Vec<[u32; 4]> {
        ranked(combinations(Variant::CHOICES), |variant| self.penalty(variant.into()))
    }
}

pub(super) fn can_rotate(product: &Product, limits: &Limits, options: &Options) -> bool {
    // A workgroup that needs whole heads leaves most cores idle. That beats a dispatch of its own
    // only while a head's weights are few.
    const MAX_HEAD_BYTES: usize = 160 << 10;
    let problem = Problem::new(product, limits, options);
    let head_bytes =
        product.rope.map_or(0, |rope| rope.head_len * product.dtype.bytes(product.depth));
    (!product.has_whole_heads() || head_bytes <= MAX_HEAD_BYTES)
        && combinations(Variant::CHOICES).any(|variant| problem.penalty(variant.into()).is_some())
}

impl Lowerer<'_> {
    /// The scores of which the product's ids are the best, if each workgroup should find its own
    /// expert among them. That spares a barrier.
    fn scores_for_ids(&self, node: &Node, product: &Product) -> Option<Operand> {
        let ids = node.input(Role::Ids).filter(|_| self.options.fusion && product.slots == 1)?;
        let router = self.ir.get(ids.value.node).filter(|_| ids.value.output == 1)?;
        let Some(Op::TopK(TopK { k })) = router.op.core else { return None };
        let scores = &router[Role::X];
        let compares_scores_as_stored = router.op.prologue.is_none()
            && router.op.routing().score == Score::Plain
            && !router.has(Role::Bias);
        // State could have been overwritten since.
        let producer = self.ir.get(scores.value.node).filter(|_| compares_scores_as_stored)?;
        let is_state = producer.writes_state() || matches!(producer.leaf(), Some(Leaf::State(_)));
        // Any other use of the router would have to wait for it. And the node's own form must not
        // cover the scores, or nodes with other ids would repeat this launch.
        let is_routers = |value: &Value| value.node == ids.value.node || *value == scores.value;
        let readers = node.values_read().filter(is_routers);
        (!is_state
            && scores.shape().row_len() <= MAX_OWN_SCORES
            && k <= MAX_OWN_RANKS
            && product.tokens <= MAX_TOKENS * k
            && readers.count() == 1
            && ids.layout == Layout::contiguous(ids.shape())
            && ids.shape().elements() == scores.shape().rows() * k
            && scores.dtype == DType::F32
            && !self.must_split(scores))
        .then(|| scores.clone())
    }

    pub(super) fn vector_product(&mut self, node: &Node, product: &Product) -> Result<()> {
        let scores = self.scores_for_ids(node, product);
        let Some(recording) = self.repeat_or_record("vector", node, &scores) else { return Ok(()) };
        let problem = Problem::new(product, self.limits, self.options);
        let no_variant = || Error::Internal(format!("no variant suits {}", product.describe()));
        let (variant, tunable) = self
            .choose(problem.key(), Variant::FIELDS, || problem.variants())
            .ok_or_else(no_variant)?;
        let variant = Variant::from(variant);
        let Variant { threads, lanes, rows, ahead } = variant;

        let mut kernel = Kernel::new(self, wgsl!("matmul/vector"), threads);
        kernel.tunable(tunable);
        // Left alone, NVIDIA's compiler asks for the weights only once the activations have come.
        // Preventing that makes integer products faster, but float ones slower.
        let pins_loads = self.limits.core.is_none() && problem.is_integer;
        kernel.pins_loads = pins_loads;
        splice!(kernel, "const PINS_LOADS = {pins_loads};");
        kernel
            .size("LANES", lanes)
            .size("ROWS", rows)
            .size("AHEAD", ahead)
            .size("TOKENS", problem.tokens);
        let panel_runs = problem.panel_runs(variant).ok_or_else(no_variant)?;
        kernel.size("PANEL_RUNS", panel_runs);
        kernel.assume_shared_bytes(problem.shared_bytes(variant, panel_runs));
        kernel.set("HAS_IDS", product.has_experts);
        kernel.set("SLOTS", product.slots);
        kernel.team("lanes_sum", lanes.min(subgroup_size(self.limits)), Combine::Sum, "f32");
        kernel.team("subgroup_sum", subgroup_size(self.limits), Combine::Sum, "f32");
        if problem.is_integer {
            kernel.include(wgsl!("matmul/bytes")).include(wgsl!("matmul/vector_int16"));
            kernel.set("HAS_ONE_SCALE", has_one_scale(product.dtype));
            kernel.team("run_max", 4, Combine::Max, "u32");
        } else {
            kernel.include(wgsl!("matmul/vector_float"));
        }
        if let Some(scores) = &scores {
            let len = scores.shape().row_len();
            kernel.include(wgsl!("matmul/own_expert"));
            kernel.size("SCORES", len).size("CHOSEN", product.tokens / scores.shape().rows());
            product.declare_weights(kernel.read_rows("scores", scores, len)?, node)?;
        } else {
            splice!(kernel, "fn find_ids(batch: u32) {{}}");
            product.declare(&mut kernel, node)?;
        }
        product.declare_norm(&mut kernel, node)?;
        kernel.read_or("mix", node.input(Role::Mix), 1, ("f32", "1.0"))?;
        product.declare_tail(&mut kernel, node)?;
        let cost = product.cost(node, problem.passes() * product.slots);
        let draft = kernel.finish(problem.groups(variant), cost);
        self.launch(node, draft)?;
        self.keep(recording);
        Ok(())
    }
}
