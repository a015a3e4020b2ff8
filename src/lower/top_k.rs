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
        let block = window.next_power_of_two().clamp(32, MAX_BLOCK) as u32;
        let windows = x.shape().rows() * len.div_ceil(window);
        // With few windows it is the time of one that counts, so more threads share it.
        let is_alone =
            windows < self.limits.compute_units as usize && self.limits.subgroup_size.is_some();
        let threads = threads_up_to(if is_alone { 4 * block } else { block }, self.limits);
        let (critics, owned) = (threads.div_ceil(block), block.div_ceil(threads));
        let (weighting, low, high) = match routing.weighting {
            Weighting::Plain => (0u32, 0.0, 0.0),
            Weighting::Softmax => (1, 0.0, 0.0),
            Weighting::Normalize(low, high) => (2, low.get(), high.get()),
        };
        let score: u32 = match routing.score {
            Score::Plain => 0,
            Score::Softmax => 1,
            Score::Sigmoid => 2,
            Score::SqrtSoftplus => 3,
        };

        let mut kernel = Kernel::new(self, wgsl!("rows/top_k"), threads);
        kernel.size("CRITICS", critics).team("critics_sum", critics, Combine::Sum, "u32");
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
        let groups = windows * window.div_ceil(block as usize);
        let draft =
            kernel.finish_streaming(node, groups, 3.0 * windows as f64 * (window as f64).powi(2));
        self.launch(node, draft)
    }
}
