//! Lookups by index.

use super::expression::Results;
use super::kernel::{Kernel, splice, threads_up_to};
use super::lowerer::{Lowerer, helper};
use super::operand::number;
use super::recipe::{File, wgsl};
use crate::compiler::fused::Node;
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::ir::{Operand, Role};
use crate::graph::prim::Op;

/// With more entries than this, blocks of them are summed first.
const MAX_SERIAL_ENTRIES: usize = 1 << 14;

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
        let shape = node[Role::X].shape();
        let (batches, count) = (shape[0], shape[1]);
        let block_len = count.isqrt();
        let blocks = if count > MAX_SERIAL_ENTRIES { count / block_len } else { 0 };
        let mut block_sums = None;
        if blocks > 0 {
            let sums = self.scratch(DType::F32, [&[batches, blocks], &shape[2..]].concat());
            let inputs = [Role::X, Role::Ids, Role::Order].map(|role| (role, node[role].clone()));
            let summing = helper(Op::SegmentSum, inputs.into(), &sums, node);
            self.sum_entries(&summing, wgsl!("index/block_sums"), [blocks, block_len], None)?;
            block_sums = Some(sums);
        }
        self.sum_entries(node, wgsl!("index/segment_sum"), [blocks, block_len], block_sums.as_ref())
    }

    fn sum_entries(
        &mut self,
        node: &Node,
        file: File,
        [blocks, block_len]: [usize; 2],
        block_sums: Option<&Operand>,
    ) -> Result<()> {
        let (x, ids, shape) = (&node[Role::X], &node[Role::Ids], &node.output().shape);
        let len: usize = shape[2..].iter().product();
        let threads = threads_up_to(256, self.limits);
        let mut kernel = Kernel::new(self, file, threads);
        kernel.include(wgsl!("index/entries")).include(wgsl!("common/long_sum"));
        kernel.set("BATCHES", shape[0]).set("IDS", ids.shape()[1]);
        kernel.set("ROWS", shape[1]).set("LEN", len);
        kernel.set("BLOCKS", blocks).set("BLOCK_LEN", block_len);
        kernel.read_rows("x", x, len)?.read("ids", ids)?.read("order", &node[Role::Order])?;
        kernel.read_or("block_sums", block_sums, len, ("f32", "0.0"))?;
        kernel.emit(node, Results::floats(1), len)?;
        let groups = (shape[0] * shape[1] * len.div_ceil(4)).div_ceil(threads as usize);
        let draft = kernel.finish_streaming(node, groups, 4.0 * x.shape().elements() as f64);
        self.launch(node, draft)
    }
}
