//! Sorting: spans in shared memory, then rounds of merges.

use super::expression::Results;
use super::kernel::{Kernel, splice, threads_up_to};
use super::launch::Cost;
use super::lowerer::Lowerer;
use super::recipe::wgsl;
use crate::compiler::fused::Node;
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::ir::{Operand, Role};

/// As many keys and positions as fit in half of the baseline's shared memory.
const MAX_SPAN: usize = 1024;

/// Keys and positions between two rounds.
type Runs = [Operand; 2];

impl Lowerer<'_> {
    pub(super) fn argsort(&mut self, node: &Node, descending: bool) -> Result<()> {
        let x = &node[Role::X];
        let (rows, len) = (x.shape().rows(), x.shape().row_len());
        let threads = threads_up_to(256, self.limits);
        let mut span = len.next_power_of_two().min(MAX_SPAN);
        let slots = span.max(2 * threads as usize);
        let cost = |steps: u32| {
            let count = (rows * len) as f64;
            Cost { flops: 16.0 * count * f64::from(steps), bytes: 16.0 * count }
        };

        let mut runs = self.runs_unless_sorted(x, span);
        let mut kernel = Kernel::new(self, wgsl!("sort/block"), threads);
        kernel.include(wgsl!("sort/bitonic")).size("SPAN", span).size("SLOTS", slots);
        kernel.set("DESCENDING", descending).read_x(node)?;
        let key = match x.dtype {
            DType::I32 => "(value: i32) -> u32 { return bitcast<u32>(value) ^ 0x80000000u; }",
            _ => "(value: f32) -> u32 { return order_key(value); }",
        };
        splice!(kernel, "fn sort_key{key}");
        kernel.put_into(node, runs.as_ref())?;
        let groups = (rows * len.div_ceil(span)).div_ceil(slots / span);
        let draft = kernel.finish(groups, cost(span.ilog2().pow(2) / 2));
        self.launch(node, draft)?;

        while let Some([keys, positions]) = runs {
            runs = self.runs_unless_sorted(x, 2 * span);
            let mut kernel = Kernel::new(self, wgsl!("sort/merge"), threads);
            kernel.set("RUN", span).read("keys", &keys)?.read("positions", &positions)?;
            kernel.put_into(node, runs.as_ref())?;
            let draft = kernel.finish((rows * len).div_ceil(threads as usize), cost(span.ilog2()));
            self.launch(node, draft)?;
            span *= 2;
        }
        Ok(())
    }

    fn runs_unless_sorted(&mut self, x: &Operand, span: usize) -> Option<Runs> {
        (span < x.shape().row_len()).then(|| [(); 2].map(|()| self.scratch(DType::I32, x.shape())))
    }
}

impl Kernel<'_> {
    /// Defines `put`, which passes an element on to the next round, or emits its position.
    fn put_into(&mut self, node: &Node, runs: Option<&Runs>) -> Result<()> {
        let shape = node[Role::X].shape();
        self.set("ROWS", shape.rows()).set("LEN", shape.row_len());
        let body = match runs {
            Some([keys, positions]) => {
                self.write("new_keys", keys).write("new_positions", positions);
                "new_keys_store(index, bitcast<i32>(key)); new_positions_store(index, position);"
            }
            None => {
                self.emit(node, Results { count: 1, dtype: DType::I32 }, shape.row_len())?;
                "emit(index, position);"
            }
        };
        splice!(self, "fn put(index: u32, key: u32, position: i32) {{ {body} }}");
        Ok(())
    }
}
