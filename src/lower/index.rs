//! Lookups by index.

use super::Lowerer;
use super::expression::Results;
use super::kernel::{Kernel, splice, threads_up_to, wgsl};
use super::operand::number;
use crate::error::Result;
use crate::graph::ir::{Node, Role};

impl Lowerer<'_> {
    pub(super) fn gather(&mut self, node: &Node) -> Result<()> {
        let (table, ids) = (&node[Role::X], &node[Role::Ids]);
        let len: usize = table.shape()[2..].iter().product();
        let count = ids.shape().elements();
        let threads = threads_up_to(256, self.limits);
        let quads = count * len.div_ceil(4);
        let fills_device = quads >= 32 * threads as usize * self.limits.compute_units as usize;
        let each: usize = if fills_device { 4 } else { 1 };
        let mut kernel = Kernel::new(self, wgsl!("index/gather"), threads);
        kernel.size("QUADS_EACH", each);
        splice!(kernel, "alias Number = {};", number(table.dtype));
        kernel.set("IDS", count).set("BATCH_IDS", ids.shape()[1]);
        kernel.set("ENTRIES", table.shape()[1]).set("LEN", len);
        kernel.read_rows("x", table, len)?.read("ids", ids)?;
        kernel.emit(node, Results { count: 1, dtype: table.dtype }, len)?;
        let draft = kernel.finish_streaming(node, quads.div_ceil(each * threads as usize), 0.0);
        self.launch(node, draft)
    }

    pub(super) fn segment_sum(&mut self, node: &Node) -> Result<()> {
        let (x, ids, shape) = (&node[Role::X], &node[Role::Ids], &node.output().shape);
        let len: usize = shape[2..].iter().product();
        let threads = threads_up_to(256, self.limits);
        let mut kernel = Kernel::new(self, wgsl!("index/segment_sum"), threads);
        kernel.set("BATCHES", shape[0]).set("IDS", ids.shape()[1]);
        kernel.set("ROWS", shape[1]).set("LEN", len);
        kernel.read_rows("x", x, len)?.read("ids", ids)?.read("order", &node[Role::Order])?;
        kernel.emit(node, Results::floats(1), len)?;
        let groups = (shape[0] * shape[1] * len.div_ceil(4)).div_ceil(threads as usize);
        let draft = kernel.finish_streaming(node, groups, x.shape().elements() as f64);
        self.launch(node, draft)
    }
}
