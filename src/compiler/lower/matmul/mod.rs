//! Matrix products: `vector` where reading the weights is the cost, `tile` where arithmetic is, and
//! `skinny` between them.

mod finish;
mod prepare;
mod product;
mod skinny;
mod tile;
mod tile_choice;
mod vector;

pub(super) use product::{Product, half_pitch};
pub(super) use tile_choice::Method;

use super::lowerer::Lowerer;
use crate::compiler::fused::Node;
use crate::error::Result;
use crate::graph::ir::Role;
use crate::limits::Limits;
use crate::options::Options;

pub(super) fn can_run(
    node: &Node,
    spare_bindings: usize,
    limits: &Limits,
    options: &Options,
) -> bool {
    let product = Product::of(node);
    if skinny::suits(&product, limits, options) {
        return product.rope.is_none() || skinny::can_rotate(&product, limits, options);
    }
    if product.is_tiled(limits, options) {
        let fits = match product.rope {
            // The tiles leave their results in scratch memory, and need few of the node's operands.
            Some(_) => product.results_fit(limits),
            // Staging adds the rows' factors, and grouping the places of the tokens.
            None => spare_bindings > usize::from(product.has_experts),
        };
        return fits && !node.has(Role::Mix);
    }
    product.rope.is_none() || vector::can_rotate(&product, limits, options)
}

impl Lowerer<'_> {
    pub(super) fn matmul(&mut self, node: &Node) -> Result<()> {
        let product = Product::of(node);
        if skinny::suits(&product, self.limits, self.options) {
            self.skinny_product(node, &product)
        } else if product.is_tiled(self.limits, self.options) {
            self.tiled_product(node, &product)
        } else {
            self.vector_product(node, &product)
        }
    }
}
