//! The sizes and the operands that all attention kernels share.

use crate::compiler::fused::Node;
use crate::compiler::lower::expression::Results;
use crate::compiler::lower::kernel::{Kernel, splice};
use crate::compiler::lower::launch::Cost;
use crate::compiler::lower::operand::device_bytes;
use crate::compiler::lower::recipe::wgsl;
use crate::error::Result;
use crate::graph::expr::Real;
use crate::graph::ir::Role;
use crate::graph::prim::{Attention, AttentionGradient, Op, Scoring, Slopes};
use crate::limits::Limits;

pub(super) struct Problem<'a> {
    pub node: &'a Node,
    pub limits: &'a Limits,
    pub batches: usize,
    pub queries: usize,
    pub cells: usize,
    /// How many of them a query is expected to see at most.
    pub expected_keys: usize,
    /// The pages of the pool, and the cells in each.
    pub pool: Option<[usize; 2]>,
    pub key_heads: usize,
    pub group_heads: usize,
    pub key_len: u32,
    pub value_len: u32,
}

impl<'a> Problem<'a> {
    pub fn new(node: &'a Node, limits: &'a Limits) -> Self {
        let [[queries, heads, key_len], [cells, key_heads, _], [.., value_len]] =
            [Role::Query, Role::Keys, Role::Values].map(|role| node[role].shape().last_axes());
        let pool = node.has(Role::Pages).then(|| [node[Role::Keys].shape()[0], cells]);
        let cells = cells * node.input(Role::Pages).map_or(1, |table| table.shape()[0]);
        let max_keys = match node.op.core {
            Some(Op::Attention(attention)) => attention.max_keys,
            _ => None,
        };
        Self {
            node,
            limits,
            batches: node[Role::Query].shape().rows() / (queries * heads),
            queries,
            cells,
            expected_keys: max_keys.map_or(cells, |keys| keys.clamp(1, cells)),
            pool,
            key_heads,
            group_heads: heads / key_heads,
            key_len: key_len as u32,
            value_len: value_len as u32,
        }
    }

    /// The rows of the queries that read one key head.
    pub fn pairs(&self) -> usize {
        self.queries * self.group_heads
    }

    pub fn rows(&self) -> usize {
        self.batches * self.key_heads * self.pairs()
    }

    /// Whether no aligned tile of this many keys crosses from one page into another.
    pub fn tiles_lie_in_pages(&self, keys: u32) -> bool {
        self.pool.is_none_or(|[_, len]| len.is_multiple_of(keys as usize))
    }

    /// In a row of an operand.
    pub fn octets(&self, role: Role) -> u64 {
        self.node[role].shape().row_len().div_ceil(8) as u64
    }

    /// Names the problem in a key of `Tuning`.
    pub fn describe(&self) -> String {
        let Self { batches, queries, key_heads, group_heads, key_len, value_len, .. } = self;
        let (keys, values) = (self.node[Role::Keys].dtype, self.node[Role::Values].dtype);
        let batches = if *batches > 1 { format!("{batches}x") } else { String::new() };
        let masked = if self.node.has(Role::Mask) { " masked" } else { "" };
        let paged = if self.pool.is_some() { " paged" } else { "" };
        format!(
            "{keys}x{key_len} {values}x{value_len} heads={key_heads}x{group_heads} \
             queries={batches}{queries}{masked}{paged}"
        )
    }

    /// `rows_per_pass` rows share one reading of a key head.
    pub fn cost(&self, rows_per_pass: usize) -> Cost {
        let cache = device_bytes(&self.node[Role::Keys]) + device_bytes(&self.node[Role::Values]);
        let passes = self.pairs().div_ceil(rows_per_pass);
        let (keys, stored) = match self.pool {
            Some([pages, len]) => (self.batches * self.expected_keys, pages * len),
            None => (self.expected_keys, self.cells),
        };
        let row_len = f64::from(self.key_len + self.value_len);
        Cost {
            flops: 2.0 * self.rows() as f64 * self.expected_keys as f64 * row_len,
            bytes: passes as f64 * cache * (keys as f64 / stored as f64),
        }
    }

    /// The operands as the kernels that keep their queries in registers read them.
    pub fn read_queries_and_cache(&self, kernel: &mut Kernel<'_>) -> Result<()> {
        kernel.size("KEY_LEN", self.key_len).size("VALUE_LEN", self.value_len);
        kernel.read_rows("query", &self.node[Role::Query], self.key_len as usize)?;
        kernel.read_matrices(&[("keys", &self.node[Role::Keys])])?;
        kernel.read_matrices(&[("values", &self.node[Role::Values])])?;
        Ok(())
    }

    /// Includes `problem.wgsl` and `pages.wgsl` with their constants and operands, and the destinations.
    pub fn declare(&self, kernel: &mut Kernel<'_>) -> Result<()> {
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
        let [pages, page_len] = self.pool.unwrap_or([1, 1]);
        kernel.include(wgsl!("attention/pages")).set("PAGED", self.pool.is_some());
        kernel.set("POOL_PAGES", pages).set("PAGE_LEN", page_len);
        kernel.read_or("pages", node.input(Role::Pages), 1, ("i32", "0"))?;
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
}
