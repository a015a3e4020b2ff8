//! Tiled products, on cooperative matrices, by integer dot products or in plain f32.

use std::ops::Range;

use super::finish::Parts;
use super::product::{Product, byte_pitch, half_pitch};
use super::skinny;
use super::tile_choice::{Method, Problem, Variant};
use crate::compiler::fused::Node;
use crate::compiler::lower::expression::Results;
use crate::compiler::lower::formats::{has_one_scale, has_wide_range};
use crate::compiler::lower::kernel::{Kernel, splice};
use crate::compiler::lower::launch::{Cost, Tunable};
use crate::compiler::lower::lowerer::Lowerer;
use crate::compiler::lower::recipe::wgsl;
use crate::compiler::lower::reuse::Order;
use crate::dtype::{DType, blocks};
use crate::error::{Error, Result};
use crate::graph::ir::{Operand, Role};

impl Kernel<'_> {
    /// Includes the parts that multiply a tile by this method.
    fn multiply_by(&mut self, method: Method, variant: Variant, product: &Product) {
        let Variant { rows, part_rows, part_tokens, buffers, .. } = variant;
        match method {
            Method::Float => {
                let is_software = self.lowerer.limits.is_software;
                splice!(self, "const IS_SOFTWARE = {is_software};");
                self.include(wgsl!("matmul/weights_in_turn"))
            }
            Method::Integer => self
                .include(wgsl!("matmul/weights_in_turn"))
                .include(wgsl!("matmul/bytes"))
                .set("X_PITCH", byte_pitch(product.depth))
                .set("HAS_ONE_SCALE", has_one_scale(product.dtype)),
            Method::Shared(_) => self
                .include(wgsl!("matmul/weights_in_turn"))
                .include(wgsl!("matmul/fragments_from_shared")),
            Method::Registers => self.include(wgsl!("matmul/fragments_in_registers")),
        };
        let Some(side) = method.side() else {
            self.include(wgsl!("matmul/tile_threads"));
            self.size("THREAD_ROWS", part_rows).size("THREAD_TOKENS", part_tokens);
            return;
        };
        self.use_coopmat(side);
        if self.lowerer.limits.known_matrix_layout {
            self.include(wgsl!("common/known_layout"))
                .include(wgsl!("matmul/results_in_registers"));
        } else {
            self.include(wgsl!("matmul/results_through_patches"));
        }
        self.size("ROW_GROUPS", rows / part_rows).size("BUFFERS", buffers);
        self.set("X_PITCH", half_pitch(product.depth) / 8);
        if product.dtype.is_quantized() {
            self.decode_to_halves(product.dtype, has_wide_range(product.dtype));
            self.include(wgsl!("matmul/tile_overflow"));
        } else {
            self.include(wgsl!("matmul/plain_halves"));
        }
    }
}

/// How a product is cut into tiles, and how those are multiplied.
pub(in crate::compiler::lower) struct Tiling {
    method: Method,
    variant: Variant,
    tunable: Tunable,
}

impl Lowerer<'_> {
    /// The tile that suits `typical` best, unless one was tuned for `product` itself.
    pub(in crate::compiler::lower) fn tiling(
        &mut self,
        product: &Product,
        typical: &Product,
        method: Method,
    ) -> Result<Tiling> {
        let problem = Problem { product, limits: self.limits, method };
        let key = format!("matmul/tile {method:?} {}", product.describe());
        let no_variant = || Error::Internal(format!("no tile suits {}", product.describe()));
        let (variant, tunable) = self
            .choose(key, Variant::FIELDS, || problem.variants(typical))
            .ok_or_else(no_variant)?;
        Ok(Tiling { method, variant: variant.into(), tunable })
    }

    fn method(&self, product: &Product) -> (Method, Option<Order>) {
        match product.cooperative_side(self.limits, self.options) {
            None if product.may_use_bytes(self.limits, self.options) => (Method::Integer, None),
            None => (Method::Float, None),
            Some(side) if !product.dtype.is_quantized() => {
                (Method::Shared(side), Some(Order::Plain))
            }
            Some(_) if self.limits.known_matrix_layout => {
                (Method::Registers, Some(Order::Fragments))
            }
            Some(side) => (Method::Shared(side), Some(Order::Chunks)),
        }
    }

    /// The order in which a product's activations are staged as f16, if they are.
    pub(super) fn staged_order(&self, product: &Product) -> Option<Order> {
        let (limits, options) = (self.limits, self.options);
        let is_tiled =
            !skinny::suits(product, limits, options) && product.is_tiled(limits, options);
        self.method(product).1.filter(|_| is_tiled)
    }

    pub(super) fn tiled_product(&mut self, node: &Node, product: &Product) -> Result<()> {
        let (method, order) = self.method(product);
        let tiling = self.tiling(product, &product.typical(self.options), method)?;
        let (x, factors) = match order {
            Some(order) => {
                self.halves(node, product, order).map(|(x, factors)| (x, Some(factors)))?
            }
            None if method == Method::Integer => (self.bytes(node, product)?, None),
            None => (self.normalized(node, product)?, None),
        };
        let grouping = product
            .has_experts
            .then(|| self.grouping(node, product, tiling.variant.tokens as usize))
            .transpose()?;
        let parts = self.room_for_parts(product, &tiling);
        let prepared = [&x].into_iter().chain(&factors).chain(&grouping);
        let extra = prepared.chain(parts.iter().flat_map(|parts| &parts.sums));
        let recording = self.repeat_or_record("tiles", node, extra);
        let may_overflow = self.may_overflow(node);
        let cost = product.cost(node, product.matrix_count.min(product.tokens));
        let bind = |kernel: &mut Kernel<'_>| {
            product.declare(kernel, node)?;
            match &grouping {
                Some(grouping) => {
                    kernel.include(wgsl!("matmul/tiles_by_expert")).read("grouping", grouping)?
                }
                None => kernel.include(wgsl!("matmul/tiles_in_order")),
            };
            match factors.as_ref().zip(order) {
                Some((factors, order)) => {
                    if product.dtype.is_quantized() {
                        kernel.set("MAY_OVERFLOW", may_overflow);
                    }
                    kernel.staged_order(order).scale_rows(product.dtype, product.matrices);
                    kernel.read("x", &x)?.read("x_factors", factors)?
                }
                None if method == Method::Integer => kernel.read("x", &x)?,
                None => kernel.read_rows("x", &x, product.depth)?,
            };
            Ok(())
        };
        if let Some(recording) = recording {
            self.multiply_tiles(node, product, &tiling, parts.as_ref(), cost, bind)?;
            self.keep(recording);
        }
        parts.map_or(Ok(()), |parts| self.finish_parts(node, &parts))
    }

    /// Whether a product's matrices might decode to more than f16 can hold. Only weights are looked
    /// at beforehand.
    pub(super) fn may_overflow(&self, node: &Node) -> bool {
        let is_known =
            |matrix: &Operand| self.is_weight(matrix) && blocks::has_plain_scales(matrix.dtype);
        let mut matrices =
            [Role::Weight, Role::SecondWeight].into_iter().filter_map(|role| node.input(role));
        self.options.has_large_scales || !matrices.all(is_known)
    }

    /// Scratch for the results that the tiles do not finish, if there are any.
    pub(in crate::compiler::lower) fn room_for_parts(
        &mut self,
        product: &Product,
        Tiling { method, variant, tunable }: &Tiling,
    ) -> Option<Parts> {
        let problem = Problem { product, limits: self.limits, method: *method };
        let rows = problem.whole_rows(*variant)..product.outputs;
        let shape = [variant.splits as usize, product.tokens * rows.len()];
        (!rows.is_empty()).then(|| {
            let sums = (0..product.matrices).map(|_| self.scratch(DType::F32, shape)).collect();
            Parts { sums, rows, tunable: tunable.clone() }
        })
    }

    /// `bind` defines the factors, and the order of the tokens.
    pub(in crate::compiler::lower) fn multiply_tiles(
        &mut self,
        node: &Node,
        product: &Product,
        tiling: &Tiling,
        parts: Option<&Parts>,
        cost: Cost,
        bind: impl Fn(&mut Kernel<'_>) -> Result<()>,
    ) -> Result<()> {
        let whole_rows = parts.map_or(product.outputs, |parts| parts.rows.start);
        let share = |rows: usize| {
            let share = rows as f64 / product.outputs as f64;
            Cost { flops: share * cost.flops, bytes: share * cost.bytes }
        };
        if whole_rows > 0 {
            let (mut kernel, groups) = self.tile_kernel(product, tiling, 0..whole_rows, 1);
            bind(&mut kernel)?;
            kernel.emit(node, Results::floats(2), product.outputs)?;
            let draft = kernel.finish(groups, share(whole_rows));
            self.launch(node, draft)?;
        }
        let Some(Parts { sums, rows, .. }) = parts else { return Ok(()) };
        let (mut kernel, groups) =
            self.tile_kernel(product, tiling, rows.clone(), tiling.variant.splits);
        bind(&mut kernel)?;
        kernel.emit_to_scratch(sums, rows.len());
        let draft = kernel.finish(groups, share(rows.len()));
        self.launch(node, draft)
    }

    /// The kernel for these rows of each matrix, and its workgroups.
    fn tile_kernel(
        &self,
        product: &Product,
        Tiling { method, variant, tunable }: &Tiling,
        outputs: Range<usize>,
        splits: u32,
    ) -> (Kernel<'_>, usize) {
        let (method, variant) = (*method, *variant);
        let problem = Problem { product, limits: self.limits, method };
        let Variant { rows, tokens, depth, .. } = variant;
        let file = match method {
            Method::Float => wgsl!("matmul/tile_float"),
            Method::Integer => wgsl!("matmul/tile_int8"),
            Method::Shared(_) | Method::Registers => wgsl!("matmul/tile_cooperative"),
        };
        let mut kernel = Kernel::new(self, file, problem.threads(variant));
        kernel
            .assume_shared_bytes(problem.shared_bytes(variant))
            .tunable(Tunable { is_follow_up: outputs.start > 0, ..tunable.clone() });
        kernel.include(wgsl!("matmul/tile")).multiply_by(method, variant, product);
        kernel.size("TILE_ROWS", rows).size("TILE_TOKENS", tokens).size("TILE_DEPTH", depth);
        kernel.set("TOKEN_TILES", problem.token_tiles(variant));
        kernel.set("ALL_TOKENS", product.tokens).set("SPLITS", splits);
        kernel.set("FIRST_ROW", outputs.start).set("LAUNCH_ROWS", outputs.len());
        (kernel, problem.tiles(variant, outputs.len()) * splits as usize)
    }
}
