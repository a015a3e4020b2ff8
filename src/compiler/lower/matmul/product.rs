//! The sizes of a matrix product, and of what is prepared for it.

use crate::compiler::fused::{HeadRope, Node};
use crate::compiler::lower::expression::Results;
use crate::compiler::lower::kernel::{Combine, Kernel, splice};
use crate::compiler::lower::launch::Cost;
use crate::compiler::lower::occupancy::matrix_registers;
use crate::compiler::lower::operand::{self, device_bytes};
use crate::compiler::lower::recipe::wgsl;
use crate::compiler::lower::variant::may_share_pipelines;
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::expr::Real;
use crate::graph::ir::{Operand, Role, Value, ValueType};
use crate::graph::prim::Pairing;
use crate::limits::Limits;
use crate::options::{Options, Precision};

/// Up to this many weights in a matrix, few tokens make a launch that is short with any tile.
const SMALL_MATRIX: usize = 1 << 20;

/// The sizes of a product, in the terms of `product.wgsl`.
#[derive(Clone, Copy)]
pub(in crate::compiler::lower) struct Product {
    pub dtype: DType,
    pub depth: usize,
    pub outputs: usize,
    /// Rows of the result.
    pub tokens: usize,
    /// Consecutive tokens that use one matrix.
    pub batch_tokens: usize,
    pub matrix_count: usize,
    pub x_share: usize,
    /// 2 for a gated product.
    pub matrices: usize,
    /// Experts that are summed into each result.
    pub slots: usize,
    pub has_experts: bool,
    /// Whether the matrices are the patches of a convolution.
    pub has_patches: bool,
    pub norm: Option<Real>,
    pub rope: Option<HeadRope>,
}

impl Product {
    pub fn of(node: &Node) -> Self {
        let (norm, rope) = (node.op.norm, node.op.rope());
        let weight = &node[Role::Weight];
        let (batch, &[outputs, depth]) =
            weight.shape().split_last_chunk().expect("a matrix has two axes");
        let (tokens, matrix_count) = (node.output().shape.rows(), batch.iter().product());
        let slots = node.input(Role::Mix).map_or(1, |mix| mix.shape().row_len());
        let has_experts = node.has(Role::Ids);
        Self {
            dtype: weight.dtype,
            depth,
            outputs,
            tokens,
            batch_tokens: if has_experts { 1 } else { tokens / matrix_count },
            matrix_count,
            x_share: tokens * slots / (node[Role::X].shape().elements() / depth),
            matrices: 1 + usize::from(node.has(Role::SecondWeight)),
            slots,
            has_experts,
            has_patches: false,
            norm,
            rope,
        }
    }

    /// A convolution: `batches` matrices of patches, each with its own filters as its tokens.
    pub fn of_patches(
        dtype: DType,
        batches: usize,
        batch_tokens: usize,
        outputs: usize,
        depth: usize,
    ) -> Self {
        Self {
            dtype,
            depth,
            outputs,
            tokens: batches * batch_tokens,
            batch_tokens,
            matrix_count: batches,
            x_share: 1,
            matrices: 1,
            slots: 1,
            has_experts: false,
            has_patches: true,
            norm: None,
            rope: None,
        }
    }

    /// Whether one kernel serves a whole class of token counts.
    pub fn has_size_classes(&self, options: &Options) -> bool {
        may_share_pipelines(options)
            && !self.has_experts
            && self.outputs * self.depth <= SMALL_MATRIX
    }

    /// The product for which the tile is chosen: the typical one of this one's size class.
    pub fn typical(&self, options: &Options) -> Self {
        let batch_tokens = match self.batch_tokens {
            _ if !self.has_size_classes(options) => return *self,
            ..=64 => 32,
            65..=256 => 128,
            _ => return *self,
        };
        Self { batch_tokens, tokens: self.matrix_count * batch_tokens, ..*self }
    }

    /// The rows of x.
    pub fn x_rows(&self) -> usize {
        self.tokens * self.slots / self.x_share
    }

    /// Whether rope needs a whole head in each workgroup, rather than whole pairs.
    pub fn has_whole_heads(&self) -> bool {
        self.rope.is_some_and(|rope| rope.norm.is_some() || rope.pairing == Pairing::Halves)
    }

    /// The side of the cooperative matrices, if this product may use them.
    pub fn cooperative_side(&self, limits: &Limits, options: &Options) -> Option<u32> {
        let allows_f16 = self.dtype == DType::F16 || self.dtype.is_encoded();
        let fits = |&side: &u32| {
            let least = matrix_registers(limits, side, [self.matrices as u32, 1], 1);
            limits.core.is_none_or(|core| least <= core.thread_registers)
        };
        limits.coopmat.filter(|_| allows_f16 && options.precision != Precision::Exact).filter(fits)
    }

    /// Whether activations may be rounded to one or two bytes, for packed dot products.
    pub fn may_use_bytes(&self, limits: &Limits, options: &Options) -> bool {
        limits.int_dot && self.dtype.is_quantized() && options.precision != Precision::Exact
    }

    /// Whether each matrix meets enough tokens for tiles to pay.
    pub fn is_tiled(&self, limits: &Limits, options: &Options) -> bool {
        let few = match self.cooperative_side(limits, options) {
            Some(_) => 4,
            None => 8,
        };
        let has_many_tokens = match self.has_experts {
            true => {
                self.tokens * self.slots > self.matrix_count.max(16)
                    && self.matrix_count < MAX_EXPERTS
            }
            false => self.batch_tokens > few,
        };
        // A copy of x is staged, which may be larger than x where that is broadcast.
        let staged = ValueType { dtype: DType::F32, shape: [self.x_rows(), self.depth].into() };
        let halves =
            ValueType { dtype: DType::F16, shape: [self.x_rows(), half_pitch(self.depth)].into() };
        let grouping = ValueType { dtype: DType::I32, shape: [most_places(self)].into() };
        let fits = |of: &ValueType| operand::fits(&Operand::whole(Value::first(0), of), limits);
        has_many_tokens && fits(&staged) && fits(&halves) && (!self.has_experts || fits(&grouping))
    }

    /// Whether one binding can hold the results in `F32`.
    pub fn results_fit(&self, limits: &Limits) -> bool {
        let results = ValueType { dtype: DType::F32, shape: [self.tokens, self.outputs].into() };
        operand::fits(&Operand::whole(Value::first(0), &results), limits)
    }

    /// Names the problem in a key of `Tuning`.
    pub fn describe(&self) -> String {
        let Self { dtype, outputs, depth, tokens, matrices, matrix_count, slots, .. } = self;
        let kind = if self.has_experts { "experts" } else { "batch" };
        let heads = self.rope.map_or(String::new(), |HeadRope { head_len, pairing, norm }| {
            format!(" rope={pairing:?}{head_len}{}", if norm.is_some() { "+norm" } else { "" })
        });
        format!(
            "{dtype} {matrices}x{outputs}x{depth} {kind}={matrix_count} slots={slots} tokens={tokens}{heads}"
        )
    }

    /// `passes` is how many times a whole matrix is read.
    pub fn cost(&self, node: &Node, passes: usize) -> Cost {
        let matrix_bytes = device_bytes(&node[Role::Weight]) / self.matrix_count as f64;
        let activations =
            self.x_rows() as f64 * self.depth as f64 + self.tokens as f64 * self.outputs as f64;
        let products = (self.tokens * self.slots * self.matrices) as f64;
        Cost {
            flops: 2.0 * products * self.outputs as f64 * self.depth as f64,
            bytes: (passes * self.matrices) as f64 * matrix_bytes + 4.0 * activations,
        }
    }

    /// Includes `product.wgsl` with its constants.
    pub fn declare_sizes(&self, kernel: &mut Kernel<'_>) {
        kernel.include(wgsl!("matmul/product")).size("MATRICES", self.matrices);
        kernel.set("DEPTH", self.depth).set("OUTPUTS", self.outputs).set("X_SHARE", self.x_share);
        kernel.set("BATCH_TOKENS", self.batch_tokens).set("MATRIX_COUNT", self.matrix_count);
        if self.matrices == 1 {
            splice!(kernel, "fn second_weight_start(row: u32) -> u32 {{ return 0u; }}");
            splice!(
                kernel,
                "fn second_weight_fetch(start: u32, run: u32) -> Packed {{ return Packed(); }}"
            );
        }
    }

    /// The same, with the weights and the ids.
    pub fn declare(&self, kernel: &mut Kernel<'_>, node: &Node) -> Result<()> {
        kernel.read_or("ids", node.input(Role::Ids), 1, ("i32", "i32(index)"))?;
        self.declare_weights(kernel, node)
    }

    /// The same without the ids.
    pub fn declare_weights(&self, kernel: &mut Kernel<'_>, node: &Node) -> Result<()> {
        self.declare_sizes(kernel);
        let first = ("weight", &node[Role::Weight]);
        match node.input(Role::SecondWeight) {
            Some(second) => kernel.read_matrices(&[first, ("second_weight", second)])?,
            None => kernel.read_matrices(&[first])?,
        };
        Ok(())
    }

    /// Binds x and the gain, for a kernel that applies the norm itself.
    pub fn declare_norm(&self, kernel: &mut Kernel<'_>, node: &Node) -> Result<()> {
        kernel.set("NORM", self.norm.is_some()).set("EPS", self.norm.map_or(0.0, Real::get));
        kernel.read_rows("x", &node[Role::X], self.depth)?;
        kernel.read_or("gain", node.input(Role::Gain), self.depth, ("f32", "1.0")).map(drop)
    }

    /// Defines `prepare_tail` and `finish_tail`: the rope if there is one, and the epilogue.
    pub fn declare_tail(&self, kernel: &mut Kernel<'_>, node: &Node) -> Result<()> {
        if let Some(HeadRope { head_len, pairing, norm }) = self.rope {
            let team = if norm.is_some() { head_len as u32 } else { 1 };
            kernel.include(wgsl!("matmul/rope_tail")).set("HEAD_LEN", head_len);
            kernel.team("head_sum", team, Combine::Sum, "f32");
            kernel.rotation(node, head_len, pairing, norm)?;
        } else {
            kernel.include(wgsl!("matmul/plain_tail"));
        }
        kernel.emit(node, Results::floats(2), self.outputs).map(drop)
    }
}

/// Grouping keeps two counters for each expert in the baseline's shared memory.
pub(super) const MAX_EXPERTS: usize = 2000;
/// The most tokens in a tile of one expert's.
pub(super) const MAX_EXPERT_TILE: usize = 128;

/// The length of a staged row: a whole number of steps for every tile depth.
pub(in crate::compiler::lower) fn half_pitch(depth: usize) -> usize {
    depth.next_multiple_of(256)
}

/// The same for bytes, in units of 16: three for each chunk of 32.
pub(super) fn byte_pitch(depth: usize) -> usize {
    half_pitch(depth) / 32 * 3
}

/// The most tiles that the tokens can need. Each expert in use may leave one partly empty, and
/// so may the ids that are out of range.
pub(super) fn expert_tiles(product: &Product, tile_tokens: usize) -> usize {
    let buckets = (product.matrix_count + 1).min(product.tokens);
    buckets + (product.tokens - buckets) / tile_tokens
}

pub(super) fn most_places(product: &Product) -> usize {
    expert_tiles(product, MAX_EXPERT_TILE) * MAX_EXPERT_TILE
}
