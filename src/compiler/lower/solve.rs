//! Triangular systems of few equations.

use super::expression::Results;
use super::kernel::{Kernel, threads_up_to};
use super::lowerer::Lowerer;
use super::recipe::wgsl;
use crate::compiler::fused::Node;
use crate::error::Result;
use crate::graph::ir::Role;

impl Lowerer<'_> {
    pub(super) fn solve_tri(&mut self, node: &Node) -> Result<()> {
        let rhs = &node[Role::X];
        let [rows, columns] = rhs.shape().last_axes();
        let threads = threads_up_to(64, self.limits);
        let mut kernel = Kernel::new(self, wgsl!("matmul/solve_tri"), threads);
        kernel.size("ROWS", rows).set("COLUMNS", columns);
        kernel.read_rows("matrix", &node[Role::Weight], rows)?.read("rhs", rhs)?;
        kernel.emit(node, Results::floats(1), columns)?;
        let groups = rhs.shape().rows() / rows * columns.div_ceil(threads as usize);
        let draft = kernel.finish_streaming(node, groups, (rhs.shape().elements() * rows) as f64);
        self.launch(node, draft)
    }
}
