//! Attention for many queries, and its gradients, in `f32` register tiles: `panels.wgsl`.

use super::problem::Problem;
use crate::compiler::fused::Node;
use crate::compiler::lower::kernel::{Combine, Kernel, splice, subgroup_size};
use crate::compiler::lower::launch::{Cost, Tunable};
use crate::compiler::lower::lowerer::Lowerer;
use crate::compiler::lower::occupancy::{Demand, prefetches};
use crate::compiler::lower::recipe::{File, wgsl};
use crate::compiler::lower::variant::{combinations, distance, ranked};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::ir::Role;
use crate::graph::prim::Differentiated;

/// The operands that are read as panels, under their names in the kernels.
const QUERY: (&str, Role) = ("query", Role::Query);
const KEYS: (&str, Role) = ("keys", Role::Keys);
const VALUES: (&str, Role) = ("values", Role::Values);
const UPSTREAM: (&str, Role) = ("upstream", Role::Upstream);

/// The floats that a thread may hold beside its block of scores, before registers run short.
const REGISTERS: f64 = 96.0;

/// What a kernel of this family multiplies.
struct Walk {
    file: File,
    /// Panel `i` of one side is dotted with panel `i` of the other, where both have one.
    own: &'static [(&'static str, Role)],
    walked: &'static [(&'static str, Role)],
    /// The walked panel whose weighted rows make the result.
    summed: (&'static str, Role),
}

impl Walk {
    const FORWARD: Self = Self {
        file: wgsl!("attention/tile_float"),
        own: &[QUERY],
        walked: &[KEYS, VALUES],
        summed: VALUES,
    };

    fn gradient(of: Differentiated) -> Self {
        let (file, walked) = (wgsl!("attention/cache_gradient"), &[QUERY, UPSTREAM]);
        match of {
            Differentiated::Query => Self {
                file: wgsl!("attention/query_gradient"),
                own: &[QUERY, UPSTREAM],
                walked: &[KEYS, VALUES],
                summed: KEYS,
            },
            Differentiated::Keys => Self { file, own: &[KEYS, VALUES], walked, summed: QUERY },
            Differentiated::Values => Self { file, own: &[KEYS], walked, summed: UPSTREAM },
        }
    }

    /// The rows of the own side and of the walked one, for one key head.
    fn sides(&self, problem: &Problem<'_>) -> [usize; 2] {
        let (pairs, cells) = (problem.pairs(), problem.cells);
        if self.own[0] == QUERY { [pairs, problem.expected_keys] } else { [cells, pairs] }
    }

    fn workgroups(&self, problem: &Problem<'_>, tile: Tile) -> usize {
        let tiles = self.sides(problem)[0].div_ceil(tile.own_rows() as usize);
        problem.batches * problem.key_heads * tiles
    }

    fn shared_bytes(&self, problem: &Problem<'_>, tile: Tile) -> u64 {
        let Tile { threads, lanes, staged, .. } = tile;
        let subgroup = subgroup_size(problem.limits);
        let panel_quads =
            u64::from(staged >= 1) * u64::from(4 * lanes) * pitches(problem, self.walked)
                + u64::from(staged >= 2) * u64::from(tile.own_rows()) * pitches(problem, self.own);
        let team_bytes = threads / subgroup * if lanes > subgroup { 28 } else { 8 };
        16 * panel_quads + u64::from(16 * tile.own_rows() * (lanes + 1) + team_bytes + 64)
    }

    fn demand(&self, problem: &Problem<'_>, tile: Tile) -> Demand {
        let Tile { threads, lanes, each, staged } = tile;
        let sums = 8 * u64::from(each) * problem.octets(self.summed.1).div_ceil(lanes.into());
        let in_flight = u64::from(staged.min(1) * 24 * lanes) * pitches(problem, self.walked)
            / u64::from(threads);
        // Where the rows of blocks do not come out even, each load keeps its own masks and shifts.
        let is_uneven = |&(_, role): &(_, Role)| {
            problem.node[role].dtype.is_quantized()
                && !u64::from(threads).is_multiple_of(problem.octets(role))
        };
        let masks = if self.walked.iter().any(is_uneven) { 2 * in_flight } else { 0 };
        let multiplying = u64::from(27 * each + 51) + masks;
        let others = match prefetches(problem.limits) || self.file != Self::FORWARD.file {
            true => multiplying + in_flight,
            false => multiplying.max(in_flight + 50),
        };
        let [registers, shared_bytes] =
            [sums + others, self.shared_bytes(problem, tile)].map(|it| it.min(1 << 20) as u32);
        Demand { threads, registers, shared_bytes }
    }

    /// How far a tile is from the best, or `None` if it cannot run.
    fn penalty(&self, problem: &Problem<'_>, tile: Tile) -> Option<f64> {
        let Tile { threads, lanes, each, staged } = tile;
        let (limits, subgroup) = (problem.limits, subgroup_size(problem.limits));
        let octets = |&(_, role): &(_, Role)| problem.octets(role);
        if !(subgroup..=limits.max_workgroup_size).contains(&threads)
            || !problem.tiles_lie_in_pages(4 * lanes)
            || self.shared_bytes(problem, tile) > u64::from(limits.max_shared_bytes)
        {
            return None;
        }

        // The forward pass has `vector.wgsl` to fall back on.
        let demand = self.demand(problem, tile);
        if self.file == Self::FORWARD.file && demand.spills(limits) {
            return None;
        }

        let excess = |ratio: f64| ratio.log2().max(0.0);
        let lane_octets = octets(&self.summed).div_ceil(lanes.into()) as f64;
        let in_flight = (u64::from(staged.min(1) * 16 * lanes) * pitches(problem, self.walked))
            as f64
            / threads as f64;
        let rows = self.sides(problem)[0];
        let all_threads = self.workgroups(problem, tile) as f64 * f64::from(threads);
        Some(
            demand.penalty(limits)
                + distance(each, 4)
                + 0.25 * (distance(threads, 128) + distance(lanes, 8))
                + [4.0, 1.5, 0.0][staged as usize]
                + 3.0 * excess((8.0 * f64::from(each) * lane_octets + in_flight) / REGISTERS)
                + excess(lane_octets * f64::from(lanes) / octets(&self.summed) as f64)
                + 2.0
                    * excess(rows.next_multiple_of(tile.own_rows() as usize) as f64 / rows as f64)
                + 1.25 * excess(128.0 * f64::from(limits.compute_units) / all_threads),
        )
    }
}

/// The quads in one row of each of these panels.
fn pitches(problem: &Problem<'_>, panels: &[(&str, Role)]) -> u64 {
    let each_octet = |role| if keeps_halves(problem, role) { 1 } else { 2 };
    panels.iter().map(|&(_, role)| each_octet(role) * problem.octets(role) + 1).sum()
}

/// Converting at each use costs arithmetic, which pays where shared memory bounds a core's threads.
fn keeps_halves(problem: &Problem<'_>, role: Role) -> bool {
    problem.limits.core.is_some() && problem.node[role].dtype == DType::F16
}

#[derive(Clone, Copy)]
pub(super) struct Tile {
    threads: u32,
    lanes: u32,
    /// A thread's own rows.
    each: u32,
    /// The sides that are in shared memory: none, the walked one, or both.
    staged: u32,
}

impl From<[u32; 4]> for Tile {
    fn from([threads, lanes, each, staged]: [u32; 4]) -> Self {
        Self { threads, lanes, each, staged }
    }
}

impl Tile {
    fn own_rows(self) -> u32 {
        self.threads / self.lanes * self.each
    }
}

impl Lowerer<'_> {
    /// Launches `tile_float.wgsl` if a tile fits, and returns whether one does.
    /// With no room for keys in shared memory, a tile saves no loads.
    pub(super) fn float_tile_attention(&mut self, problem: &Problem<'_>) -> Result<bool> {
        let walk = Walk::FORWARD;
        let Some(choice) = self.choose_tile(problem, &walk, &[1, 2]) else { return Ok(false) };
        self.walk(problem, &walk, choice, |kernel, tile| {
            kernel.team("lanes_max", tile.lanes, Combine::Max, "vec4<f32>");
            kernel.team("lanes_sum", tile.lanes, Combine::Sum, "f32");
            Ok(())
        })?;
        Ok(true)
    }

    pub(in crate::compiler::lower) fn attention_gradient(
        &mut self,
        node: &Node,
        of: Differentiated,
    ) -> Result<()> {
        let (problem, walk) = (Problem::new(node, self.limits), Walk::gradient(of));
        let no_room = || {
            let at = node.location;
            Error::Unsupported(format!("attention's gradient at {at}: too little shared memory"))
        };
        let choice = self.choose_tile(&problem, &walk, &[0, 1, 2]).ok_or_else(no_room)?;
        self.walk(&problem, &walk, choice, |kernel, _| {
            kernel.include(wgsl!("attention/gradient"));
            splice!(kernel, "const OF_VALUES = {};", of == Differentiated::Values);
            if of == Differentiated::Values {
                splice!(kernel, "fn value_dots() -> Block {{ return Block(); }}");
            }
            kernel.read("statistics", &node[Role::Statistics]).map(drop)
        })
    }

    fn choose_tile(
        &mut self,
        problem: &Problem<'_>,
        walk: &Walk,
        staged: &[u32],
    ) -> Option<(Tile, Tunable)> {
        let (name, summed) = (walk.file.path, walk.summed.0);
        let key = format!("{name} {summed} {} cells={}", problem.describe(), problem.cells);
        let threads = &[32, 64, 128, 256, 512][..if self.limits.core.is_some() { 5 } else { 4 }];
        let tiles = combinations([threads, &[4, 8, 16, 32], &[1, 2, 4], staged]);
        let variants = || ranked(tiles, |tile| walk.penalty(problem, tile.into()));
        let (tile, tunable) = self.choose(key, ["threads", "lanes", "each", "staged"], variants)?;
        Some((tile.into(), tunable))
    }

    /// `complete` adds what only this walk's kernel needs.
    fn walk(
        &mut self,
        problem: &Problem<'_>,
        walk: &Walk,
        (tile, tunable): (Tile, Tunable),
        complete: impl FnOnce(&mut Kernel<'_>, Tile) -> Result<()>,
    ) -> Result<()> {
        let mut kernel = Kernel::new(self, walk.file, tile.threads);
        kernel.assume_shared_bytes(walk.shared_bytes(problem, tile) as u32).tunable(tunable);
        kernel.include(wgsl!("attention/panels")).size("LANES", tile.lanes).size("EACH", tile.each);
        kernel.find_spans(tile.threads);
        problem.declare(&mut kernel)?;
        kernel.panels(problem, "own", walk.own, tile.staged >= 2)?;
        kernel.panels(problem, "walked", walk.walked, tile.staged >= 1)?;

        let pairs = walk.own.iter().zip(walk.walked);
        for (name, ((own, _), (walked, _))) in ["key_dots", "value_dots"].into_iter().zip(pairs) {
            kernel.instantiate(wgsl!("attention/panel_dots"), name);
            splice!(kernel, "const {name}_OCTETS = {own}_OCTETS;");
            kernel.name_panel(&format!("{name}_own"), own);
            kernel.name_panel(&format!("{name}_walked"), walked);
        }
        splice!(kernel, "const SUMMED_OCTETS = {}_OCTETS;", walk.summed.0);
        kernel.name_panel("summed", walk.summed.0);
        complete(&mut kernel, tile)?;

        let len = |&(_, role): &(_, Role)| 8.0 * problem.octets(role) as f64;
        let groups = walk.workgroups(problem, tile);
        let walked_rows = groups as f64 * walk.sides(problem)[1] as f64;
        let products = walk.own.iter().chain([&walk.summed]).map(len).sum::<f64>();
        let cost = Cost {
            flops: 2.0 * walked_rows * f64::from(tile.own_rows()) * products,
            bytes: 4.0 * walked_rows * walk.walked.iter().map(len).sum::<f64>(),
        };
        let draft = kernel.finish(groups, cost);
        self.launch(problem.node, draft)
    }
}

impl Kernel<'_> {
    /// Reads the operands of one side, and defines `request_SIDE` and `commit_SIDE` for them all.
    fn panels(
        &mut self,
        problem: &Problem<'_>,
        side: &str,
        operands: &[(&str, Role)],
        is_staged: bool,
    ) -> Result<()> {
        let file = match is_staged {
            true => wgsl!("attention/panel_shared"),
            false => wgsl!("attention/panel_direct"),
        };
        let (mut requests, mut commits) = (String::new(), String::new());
        for &(name, role) in operands {
            self.read_matrices(&[(name, &problem.node[role])])?.instantiate(file, name);
            if is_staged && keeps_halves(problem, role) {
                self.instantiate(wgsl!("attention/panel_halves"), name);
            } else if is_staged {
                self.instantiate(wgsl!("attention/panel_floats"), name);
            }
            self.size(&format!("{name}_OCTETS"), problem.octets(role) as usize);
            let row = if matches!(role, Role::Keys | Role::Values) { "cell" } else { "pair" };
            splice!(self, "const {name}_ROWS = {};", side.to_uppercase());
            splice!(self, "fn {name}_row(position: u32) -> u32 {{ return {row}_row(position); }}");
            requests += &format!("{name}_request(first, end); ");
            commits += &format!("{name}_commit(); ");
        }
        splice!(self, "fn request_{side}(first: u32, end: u32) {{ {requests}}}");
        splice!(self, "fn commit_{side}() {{ {commits}}}");
        Ok(())
    }

    fn name_panel(&mut self, name: &str, operand: &str) {
        splice!(
            self,
            "fn {name}(place: u32, octet: u32) -> mat2x4<f32> {{
    return {operand}_panel(place, octet);
}}"
        );
    }
}
