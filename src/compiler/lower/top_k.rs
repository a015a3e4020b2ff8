//! Selection of the largest values, and expert routing.

use super::expression::Results;
use super::kernel::{Combine, Kernel, threads_up_to};
use super::lowerer::{Lowerer, helper_on_x};
use super::operand;
use super::recipe::wgsl;
use super::teams::{MAX_BURST, RowKernel, Teams};
use crate::compiler::fused::{Node, Routing, Score, Weighting};
use crate::dtype::{DType, Shape};
use crate::error::Result;
use crate::graph::ir::{Operand, Role, Value, ValueType};
use crate::graph::prim::{Argsort, Op};
use crate::limits::Limits;

/// The elements that a thread keeps in registers.
const EACH: usize = 4 * MAX_BURST;
/// The team that takes out a few values, and the most for which that beats radix selection.
const SMALL_TEAM: usize = 32;
const FEW: usize = 16;
/// Each round of a tournament keeps at most one element in so many.
const LEAST_GAIN: usize = 4;

/// The winners of radix selection, and its histograms.
fn radix_shared_bytes(k: usize) -> usize {
    8 * k.next_power_of_two() + 1104
}

/// A round of selection, in which each part of a row yields its `k` largest values.
#[derive(Clone, Copy)]
enum Round {
    Few(Teams),
    Radix(Teams),
}

impl Round {
    /// `None` if `k` is so large that the rows must be sorted.
    fn new(x: &Shape, k: usize, routes: bool, limits: &Limits) -> Option<Self> {
        let (rows, len) = (x.rows(), x.row_len());
        let teams = |size: usize| Teams::of_size(size as u32, rows, len, size * EACH);
        if k <= FEW || routes {
            return Some(Self::Few(teams(len.div_ceil(4).next_power_of_two().min(SMALL_TEAM))));
        }
        let slots = k.next_power_of_two();
        // The team is the whole workgroup. A wider one may spare a round.
        let wanted = if len <= 1024 * EACH { len / 16 } else { (slots / 2).max(256) };
        let size = threads_up_to(wanted.next_power_of_two().clamp(128, 1024) as u32, limits);
        let teams = teams(size as usize);
        let fits = radix_shared_bytes(k) <= limits.max_shared_bytes as usize;
        (fits && (teams.parts == 1 || teams.part_len >= LEAST_GAIN * k))
            .then_some(Self::Radix(teams))
    }

    fn teams(self) -> Teams {
        let (Self::Few(teams) | Self::Radix(teams)) = self;
        teams
    }
}

fn routes(node: &Node, routing: Routing) -> bool {
    routing != Routing::default() || node.has(Role::Bias)
}

/// Whether the largest scratch value fits in a binding.
fn has_room(x: &Shape, k: usize, round: Option<Round>, limits: &Limits) -> bool {
    let len = round.map_or(x.row_len(), |round| round.teams().parts * k);
    let of = ValueType { dtype: DType::I32, shape: x.with_row_len(len) };
    operand::fits(&Operand::whole(Value::first(0), &of), limits)
}

pub(super) fn can_run(node: &Node, spare_bindings: usize, limits: &Limits) -> bool {
    let (k, routing) = (node.outputs[1].shape.row_len(), node.op.routing());
    let x = node[Role::X].shape();
    let round = Round::new(x, k, routes(node, routing), limits);
    // After other launches, the last one also reads the positions that they found.
    round.is_some_and(|round| round.teams().parts == 1)
        || !routes(node, routing) && spare_bindings >= 1 && has_room(x, k, round, limits)
}

impl Lowerer<'_> {
    pub(super) fn top_k(&mut self, node: &Node, k: usize, routing: Routing) -> Result<()> {
        let x = node[Role::X].shape();
        let round = Round::new(x, k, routes(node, routing), self.limits);
        if !has_room(x, k, round, self.limits) {
            return self.split(node, Role::X);
        }
        match round {
            Some(round) => self.tournament(node, round, None, k, routing),
            None => self.take_sorted(node, k),
        }
    }

    /// `positions` says where in the first round's rows the elements of `X` stood.
    fn tournament(
        &mut self,
        node: &Node,
        round: Round,
        positions: Option<&Operand>,
        k: usize,
        routing: Routing,
    ) -> Result<()> {
        let parts = round.teams().parts;
        if parts == 1 {
            return self.select(node, round, positions, k, routing);
        }
        let winners = node[Role::X].shape().with_row_len(parts * k);
        let [values, places] = [DType::F32, DType::I32].map(|dtype| self.scratch(dtype, &winners));
        let mut first_round = helper_on_x(node.op.without_epilogue(), &values, node);
        first_round.set_input(Role::SecondDestination, places.clone());
        self.select(&first_round, round, positions, k, routing)?;
        let next = Round::new(&winners, k, false, self.limits)
            .unwrap_or_else(|| unreachable!("shorter rows are no harder"));
        self.tournament(&node.with_x(values), next, Some(&places), k, routing)
    }

    fn select(
        &mut self,
        node: &Node,
        round: Round,
        positions: Option<&Operand>,
        k: usize,
        routing: Routing,
    ) -> Result<()> {
        let (file, steps_each) = match round {
            Round::Few(_) => (wgsl!("select/few"), 8 + 4 * k),
            Round::Radix(_) => (wgsl!("select/radix"), 128),
        };
        let teams = round.teams();
        let RowKernel { mut kernel, team, groups } = match round {
            Round::Few(_) => self.team_kernel(file, teams, ["f32"; 2]),
            Round::Radix(_) => self.kernel_of_teams(file, teams, teams.size),
        };
        kernel.include(wgsl!("select/winners")).set("K", k).read_x(node)?;
        kernel.include(wgsl!("rows/bursts")).size("BURST", teams.burst());
        if let Round::Few(_) = round {
            kernel.size("OWNED", k.div_ceil(team as usize)).routing(routing);
            kernel.include(wgsl!("select/take_best")).set("HAS_BIAS", node.has(Role::Bias));
            kernel.team("team_best", team, Combine::ArgMax, "vec2<u32>");
            kernel.read_or("bias", node.input(Role::Bias), teams.len, ("f32", "0.0"))?;
        } else {
            let slots = k.next_power_of_two();
            kernel.assume_shared_bytes(radix_shared_bytes(k) as u32);
            kernel.include(wgsl!("sort/bitonic")).size("SPAN", slots).size("SLOTS", slots);
        }
        kernel.read_or("positions", positions, teams.len, ("i32", "i32(index % LEN)"))?;
        kernel.write("second_destination", &node[Role::SecondDestination]);
        kernel.emit(node, Results::floats(1), k)?;
        let draft =
            kernel.finish_streaming(node, groups, (teams.rows * teams.len * steps_each) as f64);
        self.launch(node, draft)
    }

    fn take_sorted(&mut self, node: &Node, k: usize) -> Result<()> {
        let x = node[Role::X].shape();
        let order = self.scratch(DType::I32, x);
        self.argsort(&helper_on_x(Op::Argsort(Argsort { descending: true }), &order, node), true)?;
        let threads = threads_up_to(256, self.limits);
        let mut kernel = Kernel::new(self, wgsl!("select/sorted"), threads);
        kernel.set("ROWS", x.rows()).set("LEN", x.row_len()).set("K", k);
        kernel.read_x(node)?.read("order", &order)?;
        kernel.write("second_destination", &node[Role::SecondDestination]);
        kernel.emit(node, Results::floats(1), k)?;
        let draft = kernel.finish_streaming(node, (x.rows() * k).div_ceil(threads as usize), 0.0);
        self.launch(node, draft)
    }
}

impl Kernel<'_> {
    fn routing(&mut self, routing: Routing) {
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
        self.set("SCORE", score).set("WEIGHTING", weighting).set("LOW", low).set("HIGH", high);
    }
}
