//! The linear recurrence.

use super::expression::Results;
use super::kernel::{Combine, Kernel, splice, subgroup_size, threads_up_to};
use super::launch::Cost;
use super::lowerer::Lowerer;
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

/// The floats that a thread may hold of the state and of the tokens in flight.
const REGISTERS: f64 = 128.0;

/// A team keeps a row of the state in registers, and drivers crash on far too many of those.
const MAX_KEY_LEN: usize = 4096;

#[derive(Clone, Copy)]
struct Problem {
    sequences: usize,
    tokens: usize,
    heads: usize,
    value_len: usize,
    key_len: usize,
    vectors: usize,
}

impl Problem {
    fn new(node: &Node) -> Self {
        let start = node[Role::Start].shape();
        let [value_len, key_len] = start.last_axes();
        Self {
            sequences: start[0],
            tokens: node[Role::Values].shape()[1],
            heads: start.rows() / (start[0] * value_len),
            value_len,
            key_len,
            vectors: VECTORS.iter().filter(|(_, role)| node.has(*role)).count(),
        }
    }

    /// Of `[lanes, each, ahead]`: how far it is from the best, or `None` if it cannot run.
    fn penalty(self, [lanes, each, ahead]: [u32; 3], limits: &Limits) -> Option<f64> {
        let quads = self.key_len.div_ceil(4 * lanes as usize) as f64;
        let excess = |ratio: f64| ratio.log2().max(0.0);
        let registers = 4.0 * quads * f64::from(each + ahead * self.vectors as u32);
        let teams = (self.heads * self.value_len) as f64 / f64::from(each);
        let can_run = each <= lanes
            && self.value_len.is_multiple_of(each as usize)
            && ahead as usize <= self.tokens;
        // More rows for a team save loads, and more lanes lengthen each step by their sums.
        can_run.then(|| {
            0.5 * distance(each, 4)
                + 0.5 * distance(ahead, 4)
                + distance(quads, 2)
                + excess(4.0 * quads * f64::from(lanes) / self.key_len as f64)
                + 0.5 * excess(f64::from(lanes) / f64::from(subgroup_size(limits)))
                + 4.0 * excess(registers / REGISTERS)
                + excess(128.0 * f64::from(limits.compute_units) / (teams * f64::from(lanes)))
        })
    }
}

impl Lowerer<'_> {
    pub(super) fn recurrence(&mut self, node: &Node, reads_first: bool) -> Result<()> {
        let (problem, limits) = (Problem::new(node), self.limits);
        let Problem { sequences, tokens, heads, value_len, key_len, vectors } = problem;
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

        let key = format!("recurrent/scan {heads}x{value_len}x{key_len}x{vectors} tokens={tokens}");
        let shapes = combinations([&[1, 2, 4, 8, 16, 32, 64], &[1, 2, 4], &[1, 2, 4]]);
        let variants = || ranked(shapes, |shape| problem.penalty(shape, limits));
        let ([lanes, each, ahead], tunable) = self
            .choose(key, ["lanes", "each", "ahead"], variants)
            .unwrap_or_else(|| unreachable!("one row and one token at a time always works"));

        let threads = threads_up_to(64, limits);
        let mut kernel = Kernel::new(self, wgsl!("recurrent/scan"), threads);
        kernel.tunable(tunable);
        kernel.size("LANES", lanes).size("EACH", each).size("AHEAD", ahead);
        kernel.size("QUADS", key_len.div_ceil(4 * lanes as usize));
        kernel.set("SEQUENCES", sequences).set("TOKENS", tokens).set("HEADS", heads);
        kernel.set("KEY_LEN", key_len).set("VALUE_LEN", value_len);
        kernel.set("SNAPSHOTS", node[Role::SecondDestination].shape()[0]);
        kernel.set("PACKED", node.has(Role::Ids)).set("READS_FIRST", reads_first);
        kernel.set("FEEDS_BACK", node.has(Role::FeedbackQuery));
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

        let groups = sequences * (heads * value_len).div_ceil((threads / lanes * each) as usize);
        let cost = Cost {
            flops: (node[Role::Values].shape().elements() * key_len) as f64 * 2.0 * vectors as f64,
            bytes: node.inputs.iter().map(|(_, operand)| device_bytes(operand)).sum(),
        };
        let draft = kernel.finish(groups, cost);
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
