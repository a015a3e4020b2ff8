//! What tiled products need made first. Products with the same input share it, as Q, K and V do.

use super::product::{Product, byte_pitch, expert_tiles, half_pitch};
use crate::compiler::fused::Node;
use crate::compiler::lower::kernel::{Kernel, splice, threads_up_to};
use crate::compiler::lower::launch::Cost;
use crate::compiler::lower::lowerer::{Lowerer, helper};
use crate::compiler::lower::recipe::wgsl;
use crate::compiler::lower::reuse::{Activations, Order};
use crate::compiler::lower::teams::{RowKernel, Teams};
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::expr::{Expr, Real, Step};
use crate::graph::func::Func;
use crate::graph::ir::{Operand, Role};
use crate::graph::layout::Layout;
use crate::graph::prim::{Norm, NormKind, Op};

impl Kernel<'_> {
    pub(super) fn staged_order(&mut self, order: Order) -> &mut Self {
        self.include(wgsl!("matmul/staged_order")).set("ORDER", order as u32)
    }

    /// Defines `stage_quad`, which does nothing if there is nowhere to stage.
    pub(in crate::compiler::lower) fn stage_results(
        &mut self,
        to: Option<(&(Operand, Operand), Order)>,
    ) {
        let Some(((halves, factors), order)) = to else {
            return splice!(self, "fn stage_quad(index: u32, values: vec4<f32>) {{}}");
        };
        self.include(wgsl!("matmul/staged_by_producer")).staged_order(order);
        self.set("STAGED_LEN", halves.shape().row_len());
        self.bind_scratch("HALVES_BINDING", halves).bind_scratch("FACTORS_BINDING", factors);
    }
}

impl Activations {
    pub(super) fn of(node: &Node, product: &Product) -> Self {
        let (x, gain) = (node[Role::X].clone(), node.input(Role::Gain).cloned());
        Self { x, gain, norm: product.norm, depth: product.depth }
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
        let Activations { x, depth, .. } = &key.0;
        let staged = self.room_for_halves(&key.0);
        if let Some(recording) = self.repeat_or_record("halves", node, [&staged.0, &staged.1]) {
            let (mut kernel, groups) = self.staging_kernel(&key.0, order, &staged)?;
            kernel.read_rows("x", x, *depth)?;
            let elements = x.shape().elements() as f64;
            let draft =
                kernel.finish(groups, Cost { flops: 4.0 * elements, bytes: 6.0 * elements });
            self.launch(&helper(Expr::copy(), Vec::new(), &staged.0, node), draft)?;
            self.keep(recording);
        }
        self.preparations.halves.insert(key, staged.clone());
        Ok(staged)
    }

    /// What the next node will stage, if that is all of this node's results.
    pub(in crate::compiler::lower) fn staged_next(
        &self,
        node: &Node,
    ) -> Option<(Activations, Order)> {
        let next = self.next.filter(|next| next.op.core == Some(Op::Matmul))?;
        let (product, x, results) = (Product::of(next), &next[Role::X], &node[Role::Destination]);
        let order = self.staged_order(&product)?;
        let is_whole = |it: &Operand| it.layout == Layout::contiguous(it.shape());
        let reads_results = x.value == results.value
            && is_whole(x)
            && is_whole(results)
            && x.shape().elements() == results.shape().elements()
            && results.dtype == DType::F32
            && !node.has(Role::Rows)
            && next.inputs.iter().all(|(_, operand)| !self.must_split(operand));
        reads_results.then(|| (Activations::of(next, &product), order))
    }

    pub(in crate::compiler::lower) fn room_for_halves(
        &mut self,
        activations: &Activations,
    ) -> (Operand, Operand) {
        let Activations { x, depth, .. } = activations;
        let rows = x.shape().elements() / depth;
        (self.scratch(DType::F16, [rows, half_pitch(*depth)]), self.scratch(DType::F32, [rows]))
    }

    /// `stage_halves.wgsl` without its `x_quad`, and its workgroups.
    pub(super) fn staging_kernel(
        &self,
        Activations { x, gain, norm, depth }: &Activations,
        order: Order,
        (halves, factors): &(Operand, Operand),
    ) -> Result<(Kernel<'_>, usize)> {
        let teams = Teams::for_rows(&x.layout, *depth, self.limits);
        let RowKernel { mut kernel, team, groups } =
            self.team_kernel(wgsl!("matmul/stage_halves"), teams, ["f32"; 2]);
        kernel.size("HELD", depth.div_ceil(4 * team as usize).min(8));
        kernel.set("NORM", norm.is_some()).set("EPS", norm.map_or(0.0, Real::get));
        kernel.set("PITCH", half_pitch(*depth)).staged_order(order);
        kernel.read_or("gain", gain.as_ref(), *depth, ("f32", "1.0"))?;
        kernel.bind_scratch("HALVES_BINDING", halves).bind_scratch("FACTORS_BINDING", factors);
        Ok((kernel, groups))
    }

    /// The same as chunks of bytes with their scales, in rows of `byte_pitch` quads.
    pub(super) fn bytes(&mut self, node: &Node, product: &Product) -> Result<Operand> {
        let key = Activations::of(node, product);
        if let Some(known) = self.preparations.bytes.get(&key) {
            return Ok(known.clone());
        }
        let x = self.normalized(node, product)?;
        let (rows, pitch) = (product.x_rows(), byte_pitch(product.depth));
        let bytes = self.scratch(DType::I32, [rows, 4 * pitch]);
        let (chunks, threads) = (rows * pitch / 3, threads_up_to(128, self.limits));
        let mut kernel = Kernel::new(self, wgsl!("matmul/stage_bytes"), threads);
        kernel.include(wgsl!("matmul/bytes")).set("ROWS", rows).set("ROW_CHUNKS", pitch / 3);
        kernel.read_rows("x", &x, product.depth)?.bind_scratch("BYTES_BINDING", &bytes);
        let elements = (rows * product.depth) as f64;
        let cost = Cost { flops: 4.0 * elements, bytes: 5.5 * elements };
        let draft = kernel.finish(chunks.div_ceil(threads as usize), cost);
        self.launch(&helper(Expr::copy(), Vec::new(), &bytes, node), draft)?;
        self.preparations.bytes.insert(key, bytes.clone());
        Ok(bytes)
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
