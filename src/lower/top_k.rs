//! Selection of the largest values, and expert routing.

use super::elementwise::helper;
use super::epilogue::Results;
use super::kernel::{Combine, Kernel, threads_up_to, wgsl};
use super::{Lowerer, operand};
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::ir::{Node, Operand, Role, Routing, Score, Weighting};

/// The longest row that one workgroup ranks whole.
const MAX_BLOCK: usize = 1024;

pub(super) fn can_route(node: &Node) -> bool {
    node[Role::X].shape().row_len() <= MAX_BLOCK
}

impl Lowerer<'_> {
    /// Ranking costs the square of its window, so a long row goes through rounds of a tournament.
    pub(super) fn top_k(&mut self, node: &Node, k: usize, routing: Routing) -> Result<()> {
        let window = (4 * k).next_power_of_two().max(256);
        let (mut x, mut positions) = (node[Role::X].clone(), None);
        while x.shape().row_len() > window.max(MAX_BLOCK) {
            let winners = x.shape().with_row_len(x.shape().row_len().div_ceil(window) * k);
            let (values, places) =
                (self.scratch(DType::F32, &winners), self.scratch(DType::I32, winners));
            if !operand::fits(&values, self.limits) {
                break;
            }
            let inputs = vec![(Role::X, x), (Role::SecondDestination, places.clone())];
            let round = helper(node.op.clone(), inputs, &values, node);
            self.rank(&round, positions.as_ref(), window, k, routing)?;
            (x, positions) = (values, Some(places));
        }
        let window = x.shape().row_len();
        let mut last_round = node.clone();
        last_round.set_input(Role::X, x);
        self.rank(&last_round, positions.as_ref(), window, k, routing)
    }

    /// `positions` says where in the first round's rows the elements of `X` stood.
    fn rank(
        &mut self,
        node: &Node,
        positions: Option<&Operand>,
        window: usize,
        k: usize,
        routing: Routing,
    ) -> Result<()> {
        let x = &node[Role::X];
        let len = x.shape().row_len();
        let block = window.min(MAX_BLOCK);
        let threads = threads_up_to(block.next_power_of_two().max(32) as u32, self.limits);
        let owned = block.div_ceil(threads as usize);
        let (weighting, low, high) = match routing.weighting {
            Weighting::Plain => (0u32, 0.0, 0.0),
            // Where all chosen values are -inf, the sum is 0 and the weights must be too.
            Weighting::Softmax => (1, 1.0, f32::MAX),
            Weighting::Normalize(low, high) => (2, low.get(), high.get()),
        };
        let score: u32 = match routing.score {
            Score::Plain => 0,
            Score::Softmax => 1,
            Score::Sigmoid => 2,
            Score::SqrtSoftplus => 3,
        };

        let mut kernel = Kernel::new(self, wgsl!("rows/top_k"), threads);
        kernel.size("OWNED", owned).set("LEN", len).set("WINDOW", window).set("K", k);
        kernel.set("SCORE", score).set("WEIGHTING", weighting).set("LOW", low).set("HIGH", high);
        kernel.team("team_sum", threads, Combine::Sum, "f32").team(
            "team_max",
            threads,
            Combine::Max,
            "f32",
        );
        kernel.read("x", x)?.read_or("bias", node.input(Role::Bias), len, ("f32", "0.0"))?;
        kernel.read_or("positions", positions, len, ("i32", "i32(index % LEN)"))?;
        kernel.write("second_destination", &node[Role::SecondDestination]);
        kernel.emit(node, Results::floats(1), k)?;
        let windows = x.shape().rows() * len.div_ceil(window);
        let groups = windows * window.div_ceil(owned * threads as usize);
        let draft =
            kernel.finish_streaming(node, groups, 3.0 * windows as f64 * (window as f64).powi(2));
        self.launch(node, draft)
    }
}
