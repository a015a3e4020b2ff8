//! The linear recurrence.

use super::expression::Results;
use super::kernel::{Combine, Kernel, splice, subgroup_size};
use super::launch::Cost;
use super::lowerer::Lowerer;
use super::occupancy::Demand;
use super::operand::{self, device_bytes};
use super::recipe::wgsl;
use super::variant::{combinations, distance, ranked};
use crate::compiler::fused::Node;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::expr::Expr;
use crate::graph::ir::{Operand, Role};
use crate::graph::layout::Layout;
use crate::limits::Limits;

/// The operands in the shape of the keys. The first ones share a binding where those run short.
const VECTORS: [(&str, Role); 5] = [
    ("feedback_key", Role::FeedbackKey),
    ("feedback_query", Role::FeedbackQuery),
    ("keys", Role::Keys),
    ("query", Role::Query),
    ("decay", Role::Decay),
];

/// The floats that a thread may hold of the state, of one token, and of the block in flight.
const REGISTERS: f64 = 160.0;

/// A team keeps a row of the state in registers, and drivers crash on far too many of those.
const MAX_KEY_LEN: usize = 4096;

/// In the terms of `scan.wgsl`.
#[derive(Clone, Copy)]
struct Variant {
    threads: u32,
    lanes: u32,
    each: u32,
    block: u32,
}

impl From<[u32; 4]> for Variant {
    fn from([threads, lanes, each, block]: [u32; 4]) -> Self {
        Self { threads, lanes, each, block }
    }
}

impl Variant {
    const FIELDS: [&str; 4] = ["threads", "lanes", "each", "block"];
    const CHOICES: [&[u32]; 4] =
        [&[64, 128, 256], &[1, 2, 4, 8, 16, 32, 64], &[1, 2, 4], &[1, 2, 4, 8, 16]];

    fn group_rows(self) -> u32 {
        self.threads / self.lanes * self.each
    }
}

#[derive(Clone, Copy)]
struct Problem {
    sequences: usize,
    tokens: usize,
    /// Of one sequence, if those that are packed share the tokens evenly.
    usual_tokens: usize,
    heads: usize,
    value_len: usize,
    key_len: usize,
    vectors: usize,
}

impl Problem {
    fn new(node: &Node) -> Self {
        let start = node[Role::Start].shape();
        let [value_len, key_len] = start.last_axes();
        let tokens = node[Role::Values].shape()[1];
        Self {
            sequences: start[0],
            tokens,
            usual_tokens: if node.has(Role::Ids) { tokens.div_ceil(start[0]) } else { tokens },
            heads: start.rows() / (start[0] * value_len),
            value_len,
            key_len,
            vectors: VECTORS.iter().filter(|(_, role)| node.has(*role)).count(),
        }
    }

    /// A lane's share of a vector.
    fn quads(self, variant: Variant) -> u32 {
        (self.key_len as u32).div_ceil(4 * variant.lanes)
    }

    /// The threads whose teams always have the same head.
    fn crew(self, Variant { threads, lanes, each, .. }: Variant) -> u32 {
        let doublings = (self.value_len / each as usize).trailing_zeros();
        lanes << doublings.min((threads / lanes).ilog2())
    }

    /// The quads that a crew stages of each vector.
    fn crew_quads(self, variant: Variant) -> u32 {
        variant.block * variant.lanes * self.quads(variant)
    }

    fn shared_bytes(self, variant: Variant, is_staged: bool, limits: &Limits) -> u32 {
        let Variant { threads, block, .. } = variant;
        let crew_quads = if is_staged { self.crew_quads(variant) } else { 1 };
        let vectors = 16 * self.vectors as u32 * threads / self.crew(variant) * crew_quads;
        let items = (block * variant.group_rows()).next_multiple_of(threads);
        let team_sums = 28 * threads / subgroup_size(limits);
        vectors + 8 * items + 4 * block + team_sums + 64
    }

    fn is_staged(self, variant: Variant, limits: &Limits) -> bool {
        self.shared_bytes(variant, true, limits) <= limits.max_shared_bytes
    }

    fn groups(self, variant: Variant) -> usize {
        self.sequences * (self.heads * self.value_len).div_ceil(variant.group_rows() as usize)
    }

    /// How far a variant is from the best, or `None` if it cannot run.
    fn penalty(self, variant: Variant, limits: &Limits) -> Option<f64> {
        let Variant { threads, lanes, each, block } = variant;
        let is_staged = self.is_staged(variant, limits);
        let can_run = each <= lanes
            && self.value_len.is_multiple_of(each as usize)
            && (subgroup_size(limits)..=limits.max_workgroup_size).contains(&threads)
            && (block as usize) < 2 * self.tokens
            && (is_staged || block == 1)
            && self.shared_bytes(variant, is_staged, limits) <= limits.max_shared_bytes;
        can_run.then_some(())?;

        let excess = |ratio: f64| ratio.log2().max(0.0);
        let (quads, vectors) = (self.quads(variant), self.vectors as u32);
        let loads = self.crew_quads(variant).div_ceil(self.crew(variant));
        let registers = 4 * (quads * (each + vectors) + u32::from(is_staged) * loads * vectors);
        let all_threads = (self.heads * self.value_len) as f64 * f64::from(lanes / each);
        let shared_bytes = self.shared_bytes(variant, is_staged, limits);
        let demand = Demand { threads, registers: registers + 48, shared_bytes };
        // More rows for a team save loads, and more lanes lengthen each step by their sums.
        Some(
            demand.penalty(limits)
                + 0.5 * distance(each, 2)
                + 0.5 * distance(block, self.usual_tokens.next_power_of_two().min(16) as u32)
                + 0.25 * distance(threads, 128)
                + distance(quads, 2)
                + f64::from(!is_staged)
                + excess(f64::from(4 * quads * lanes) / self.key_len as f64)
                + 0.5 * excess(f64::from(lanes) / f64::from(subgroup_size(limits)))
                + 4.0 * excess(f64::from(registers) / REGISTERS)
                + excess(128.0 * f64::from(limits.compute_units) / all_threads),
        )
    }
}

impl Lowerer<'_> {
    pub(super) fn recurrence(&mut self, node: &Node, reads_first: bool) -> Result<()> {
        let (problem, limits) = (Problem::new(node), self.limits);
        let Problem { sequences, tokens, heads, value_len, key_len, vectors, .. } = problem;
        if key_len > MAX_KEY_LEN {
            return Err(Error::Unsupported(format!(
                "recurrence at {}: keys of {key_len} elements are over the limit of {MAX_KEY_LEN}",
                node.location
            )));
        }
        let present = || VECTORS.into_iter().filter(|(_, role)| node.has(*role));
        let excess = node.inputs.len().saturating_sub(limits.max_bindings as usize);
        let stacked: Vec<_> = present().take(if excess > 0 { excess + 1 } else { 0 }).collect();
        let stack = match &stacked[..] {
            [] => None,
            operands => match self.stack(node, operands)? {
                None => return self.split(node, Role::Destination),
                stack => stack,
            },
        };

        let key = format!(
            "recurrent/scan {heads}x{value_len}x{key_len}x{vectors} tokens={} of {tokens}",
            problem.usual_tokens
        );
        let shapes = combinations(Variant::CHOICES);
        let variants = || ranked(shapes, |shape| problem.penalty(shape.into(), limits));
        let (variant, tunable) = self
            .choose(key, Variant::FIELDS, variants)
            .unwrap_or_else(|| unreachable!("one row and one token at a time always works"));
        let variant @ Variant { threads, lanes, each, block } = variant.into();
        let is_staged = problem.is_staged(variant, limits);

        let mut kernel = Kernel::new(self, wgsl!("recurrent/scan"), threads);
        kernel.assume_shared_bytes(problem.shared_bytes(variant, is_staged, limits));
        kernel.include(wgsl!("recurrent/scan_vectors")).tunable(tunable);
        kernel.size("LANES", lanes).size("EACH", each).size("BLOCK", block);
        kernel.size("QUADS", problem.quads(variant)).size("CREW", problem.crew(variant));
        kernel.size("VECTORS", vectors);
        splice!(kernel, "const IS_STAGED = {is_staged};");
        kernel.set("SEQUENCES", sequences).set("TOKENS", tokens).set("HEADS", heads);
        kernel.set("KEY_LEN", key_len).set("VALUE_LEN", value_len);
        kernel.set("SNAPSHOTS", node[Role::SecondDestination].shape()[0]);
        kernel.set("PACKED", node.has(Role::Ids)).set("READS_FIRST", reads_first);
        kernel.set("HAS_ONE_DECAY", node[Role::Decay].layout.strides.last() == Some(&0));
        kernel.team("lanes_sum", lanes, Combine::Sum, "vec4<f32>");
        kernel.team("group_min", threads, Combine::Min, "u32");
        kernel.team("group_max", threads, Combine::Max, "u32");
        kernel.team("group_sum", threads, Combine::Sum, "u32");

        if let Some(stack) = &stack {
            kernel.read_rows("stack", stack, key_len)?;
            kernel.declare("STACKED_ROWS", "u32", node[Role::Keys].shape().rows());
        }
        for (name, role) in VECTORS {
            let place = stacked.iter().position(|(_, stacked)| *stacked == role);
            let source = match (place, node.input(role)) {
                (Some(place), _) => format!("stack_quad({place}u * STACKED_ROWS + row, column)"),
                (None, None) => "keys_quad(row, column)".to_owned(),
                (None, Some(operand)) => {
                    kernel.read_rows(name, operand, key_len)?;
                    continue;
                }
            };
            splice!(
                kernel,
                "fn {name}_quad(row: u32, column: u32) -> vec4<f32> {{ return {source}; }}"
            );
        }
        kernel.read("values", &node[Role::Values])?;
        kernel.read_rows("start", &node[Role::Start], key_len)?;
        kernel.read_or("ids", node.input(Role::Ids), tokens, ("i32", "0"))?;
        kernel.write("states", &node[Role::SecondDestination]);
        kernel.emit(node, Results::floats(1), value_len)?;

        let cost = Cost {
            flops: (node[Role::Values].shape().elements() * key_len) as f64 * 2.0 * vectors as f64,
            bytes: node.inputs.iter().map(|(_, operand)| device_bytes(operand)).sum(),
        };
        let draft = kernel.finish(problem.groups(variant), cost);
        self.launch(node, draft)
    }

    /// Copies operands of one shape into one value, unless that would not fit a binding.
    fn stack(&mut self, node: &Node, operands: &[(&str, Role)]) -> Result<Option<Operand>> {
        let shape = node[Role::Keys].shape();
        let stack = self.scratch(DType::F32, [operands.len(), shape.rows(), shape.row_len()]);
        if !operand::fits(&stack, self.limits) {
            self.lowered.scratch.pop();
            return Ok(None);
        }
        for (place, &(_, role)) in operands.iter().enumerate() {
            let layout = Layout { offset: place * shape.elements(), ..Layout::contiguous(shape) };
            self.compute(Expr::copy(), &[&node[role]], &stack.with_layout(layout), node)?;
        }
        Ok(Some(stack))
    }
}
