//! What tiled products need made first. Products with the same input share it, as Q, K and V do.

use std::collections::HashMap;

use super::Product;
use crate::compiler::fused::Node;
use crate::compiler::lower::elementwise::helper;
use crate::compiler::lower::kernel::{Kernel, threads_up_to, wgsl};
use crate::compiler::lower::teams::RowKernel;
use crate::compiler::lower::{Cost, Lowerer};
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::expr::{Expr, Real, Step};
use crate::graph::func::Func;
use crate::graph::ir::{Operand, Role};
use crate::graph::prim::{Norm, NormKind, Op};

/// Grouping keeps two counters for each expert in the baseline's shared memory.
pub(super) const MAX_EXPERTS: usize = 2000;
/// The most tokens in a tile of one expert's.
pub(super) const MAX_EXPERT_TILE: usize = 128;

/// The length of a staged row: a whole number of steps for every tile depth.
pub(in crate::compiler::lower) fn half_pitch(depth: usize) -> usize {
    depth.next_multiple_of(256)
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

/// The order of a staged row, which is the one in which the weights come out of their decoder.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Order {
    Plain,
    Chunks,
    Fragments,
}

impl Kernel<'_> {
    pub(super) fn staged_order(&mut self, order: Order) -> &mut Self {
        self.include(wgsl!("matmul/staged_order")).set("ORDER", order as u32)
    }
}

/// The activations of a product, before its norm.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Activations {
    x: Operand,
    gain: Option<Operand>,
    norm: Option<Real>,
    depth: usize,
}

impl Activations {
    fn of(node: &Node, product: &Product) -> Self {
        let (x, gain) = (node[Role::X].clone(), node.input(Role::Gain).cloned());
        Self { x, gain, norm: product.norm, depth: product.depth }
    }
}

#[derive(Default)]
pub(in crate::compiler::lower) struct Preparations {
    normalized: HashMap<Activations, Operand>,
    halves: HashMap<(Activations, Order), (Operand, Operand)>,
    groupings: HashMap<(Operand, usize, usize), Operand>,
}

impl Preparations {
    pub fn count(&self) -> usize {
        let Self { normalized, halves, groupings } = self;
        normalized.len() + halves.len() + groupings.len()
    }
}

impl Lowerer<'_> {
    /// The product's activations after its norm, if it has one.
    pub(super) fn normalized(&mut self, node: &Node, product: &Product) -> Result<Operand> {
        let Some(eps) = product.norm else { return Ok(node[Role::X].clone()) };
        let key = Activations::of(node, product);
        if let Some(known) = self.preparations.normalized.get(&key) {
            return Ok(known.clone());
        }
        let normalized = self.scratch(DType::F32, key.x.shape());
        let op = Op::Norm(Norm { kind: NormKind::Rms, eps });
        let mut norm = helper(op, vec![(Role::X, key.x.clone())], &normalized, node);
        if let Some(gain) = &key.gain {
            norm.set_input(Role::Arg(0), gain.clone());
            let gain = norm.op.epilogue.push(Step::Arg(0));
            norm.op.epilogue.apply(Func::Mul, [0, gain]);
        }
        self.node(&norm)?;
        self.preparations.normalized.insert(key, normalized.clone());
        Ok(normalized)
    }

    /// The same as scaled f16 rows, and each row's factor.
    pub(super) fn halves(
        &mut self,
        node: &Node,
        product: &Product,
        order: Order,
    ) -> Result<(Operand, Operand)> {
        let key = (Activations::of(node, product), order);
        if let Some(known) = self.preparations.halves.get(&key) {
            return Ok(known.clone());
        }
        let (Activations { x, gain, norm, depth }, _) = &key;
        let (rows, pitch) = (product.x_rows(), half_pitch(*depth));
        let (halves, factors) =
            (self.scratch(DType::F16, [rows, pitch]), self.scratch(DType::F32, [rows]));
        if let Some(recording) = self.repeat_or_record("halves", node, [&halves, &factors]) {
            let RowKernel { mut kernel, team, groups } =
                self.row_kernel(wgsl!("matmul/stage_halves"), x, *depth)?;
            kernel.size("HELD", depth.div_ceil(4 * team as usize).min(8));
            kernel.set("NORM", norm.is_some()).set("EPS", norm.map_or(0.0, Real::get));
            kernel.set("PITCH", pitch).staged_order(order);
            kernel.read_or("gain", gain.as_ref(), *depth, ("f32", "1.0"))?;
            kernel
                .bind_scratch("HALVES_BINDING", &halves)
                .bind_scratch("FACTORS_BINDING", &factors);
            let elements = (rows * depth) as f64;
            let draft =
                kernel.finish(groups, Cost { flops: 4.0 * elements, bytes: 6.0 * elements });
            self.launch(&helper(Expr::copy(), Vec::new(), &halves, node), draft)?;
            self.keep(recording);
        }
        self.preparations.halves.insert(key, (halves.clone(), factors.clone()));
        Ok((halves, factors))
    }

    /// For each place in each tile of one expert's tokens, the token, or -1.
    pub(super) fn grouping(
        &mut self,
        node: &Node,
        product: &Product,
        tile_tokens: usize,
    ) -> Result<Operand> {
        let key = (node[Role::Ids].clone(), product.matrix_count, tile_tokens);
        if let Some(known) = self.preparations.groupings.get(&key) {
            return Ok(known.clone());
        }
        let places = expert_tiles(product, tile_tokens) * tile_tokens;
        let grouping = self.scratch(DType::I32, [places]);
        let mut kernel =
            Kernel::new(self, wgsl!("matmul/group_by_expert"), threads_up_to(1024, self.limits));
        kernel.size("BUCKETS", product.matrix_count + 1).set("TOKENS", product.tokens);
        kernel.set("TILE_TOKENS", tile_tokens).set("PLACES", places);
        kernel.read("ids", &key.0)?.bind_scratch("GROUPING_BINDING", &grouping);
        let draft =
            kernel.finish(1, Cost { flops: 0.0, bytes: 4.0 * (places + product.tokens) as f64 });
        self.launch(&helper(Expr::copy(), Vec::new(), &grouping, node), draft)?;
        self.preparations.groupings.insert(key, grouping.clone());
        Ok(grouping)
    }
}
