//! Makes a run fail if a user's index lies past the end.
//!
//! Kernels read zeros there, which splitting and composite ops rely on. So the host checks instead:
//! an input when it is set, and computed indices through a hidden output. Indices that are known to
//! be small enough, such as those of `top_k`, cost nothing.

use std::sync::Arc;

use super::builder::{Graph, Tensor};
use super::checked::require;
use super::expr::{Expr, Step, StepId};
use super::func::Func;
use super::ir::{IndexCheck, Ir, Node, Operand, Origin, Role};
use super::layout::Layout;
use super::prim::{Leaf, Map, Op};
use crate::dtype::DType;
use crate::error::Error;

/// Of more computed indices than this, only the largest comes back to the host.
const MAX_READ_BACK: usize = 4096;
/// How many nodes back a bound is looked for.
const MAX_DEPTH: usize = 6;

impl Graph {
    /// Builds lookups for which an index past the end is padding, as a negative one is: it reads
    /// zeros and writes nothing. Elsewhere such an index makes the run fail.
    ///
    /// ```
    /// use vkgraph::{DType, Graph};
    ///
    /// let g = Graph::new();
    /// let (table, ids) = (g.input("table", DType::F32, [8, 4]), g.input("ids", DType::I32, [3]));
    /// g.output("rows", g.without_index_checks(|| table.get_rows(ids)));
    /// ```
    pub fn without_index_checks<T>(&self, build: impl FnOnce() -> T) -> T {
        let outer = std::mem::replace(&mut self.builder.borrow_mut().skips_checks, true);
        let results = build();
        self.builder.borrow_mut().skips_checks = outer;
        results
    }
}

impl Tensor<'_> {
    /// Has each run check that these ids, which `op` has just taken, are below `len`. Within
    /// a composite op it does nothing: those are not the user's ids.
    #[track_caller]
    pub(crate) fn check_below(self, op: &'static str, len: usize) {
        let graph = self.graph;
        if graph.builder.borrow().composite.is_some() || graph.builder.borrow().skips_checks {
            return;
        }
        let location = std::panic::Location::caller().into();
        graph.composite(op, || {
            let ids = graph.operand(self)?;
            let mut ids = ids.with_layout(ids.layout.distinct());
            let Ok(end) = i32::try_from(len) else {
                require!(ids.dtype != DType::I64, "I64 ids reach {} entries, not {len}", i32::MAX);
                return Ok(());
            };
            if bound(&graph.builder.borrow().ir, &ids, MAX_DEPTH) < end {
                return Ok(());
            }
            if !is_fit_for_host(&graph.builder.borrow().ir, &ids) {
                // Maxima are of floats, which near 0 tell every index apart.
                let excess =
                    (graph.handle(ids.clone()).to_ids().maximum(-1) - end).cast(DType::F32);
                let largest = excess.reshape([ids.shape().elements()]).max(0).cast(DType::I32);
                ids = (largest.minimum(i32::MAX - end) + end).operand()?;
            }
            graph.builder.borrow_mut().ir.add_check(op.into(), location, len, ids);
            Ok(())
        });
    }
}

fn is_fit_for_host(ir: &Ir, ids: &Operand) -> bool {
    let is_small = ir.value_type(ids.value).shape.elements() <= MAX_READ_BACK;
    let leaf = ir[ids.value.node].leaf();
    !ids.layout.may_overlap() && leaf.map_or(is_small, |leaf| matches!(leaf, Leaf::Input(_)))
}

/// A number that none of the elements exceeds, or else the largest `I32`.
fn bound(ir: &Ir, ids: &Operand, depth: usize) -> i32 {
    let node = &ir[ids.value.node];
    let saturated = |n: usize| i32::try_from(n).unwrap_or(i32::MAX);
    match &node.op {
        _ if ids.layout.is_empty() => i32::MIN,
        _ if ids.dtype == DType::U8 => u8::MAX.into(),
        _ if depth == 0 || !matches!(ids.dtype, DType::I32 | DType::I64) => i32::MAX,
        Op::Leaf(Leaf::Iota) => saturated(ids.layout.span().end - 1),
        Op::Leaf(Leaf::Constant(bytes)) => {
            let all = Layout::contiguous(&[bytes.len() / ids.dtype.block_bytes()].into());
            i32::try_from(largest(ids.dtype, bytes, &all)).unwrap_or(i32::MAX)
        }
        Op::TopK(_) | Op::Argsort(_) => saturated(node[Role::X].shape().row_len() - 1),
        Op::Gather => bound(ir, &node[Role::X], depth - 1).max(0),
        Op::Map(Map(expr)) => bound_of_step(ir, node, expr, expr.last(), depth - 1),
        _ => i32::MAX,
    }
}

fn bound_of_step(ir: &Ir, node: &Node, expr: &Expr, step: StepId, depth: usize) -> i32 {
    let of = |step: &StepId| bound_of_step(ir, node, expr, *step, depth);
    match expr.step(step) {
        Step::Int(value) => *value,
        Step::Arg(arg) => bound(ir, &node[Role::Arg(*arg)], depth),
        Step::Apply(Func::Min, args) => of(&args[0]).min(of(&args[1])),
        Step::Apply(Func::Max, args) => of(&args[0]).max(of(&args[1])),
        Step::Apply(Func::Select, args) => of(&args[1]).max(of(&args[2])),
        _ => i32::MAX,
    }
}

fn largest(dtype: DType, bytes: &[u8], layout: &Layout) -> i64 {
    fn among<T: Copy, I: Into<i64> + Ord>(
        all: &[T],
        layout: &Layout,
        read: impl Fn(T) -> I,
    ) -> i64 {
        let places = (0..layout.shape.elements()).map(|index| layout.locate(index));
        let largest = match layout.is_contiguous() {
            true => all[layout.span()].iter().copied().map(read).max(),
            false => places.map(|place| read(all[place])).max(),
        };
        largest.map_or(i64::MIN, Into::into)
    }

    match dtype {
        DType::I64 => among(bytes.as_chunks().0, layout, i64::from_le_bytes),
        DType::U8 => among(bytes, layout, u8::from),
        _ => among(bytes.as_chunks().0, layout, i32::from_le_bytes),
    }
}

impl Ir {
    /// `ids` is a view of an input or of a computed value, and shows no element twice.
    pub(crate) fn add_check(&mut self, op: Arc<str>, location: Origin, len: usize, ids: Operand) {
        let Operand { value, dtype, layout } = ids;
        let (port, is_input) = match &self[value.node].op {
            Op::Leaf(Leaf::Input(name)) => (name.clone(), true),
            _ => (format!("\0indices {}.{}", value.node, value.output).into(), false),
        };
        let is_known = |known: &IndexCheck| {
            (&known.port, known.dtype, &known.layout) == (&port, dtype, &layout) && known.len <= len
        };
        if self.checks.iter().any(is_known) {
            return;
        }
        if !is_input {
            self.outputs.push((format!("{port} {}", self.checks.len()), value));
        }
        self.checks.push(IndexCheck { op, location, len, port, is_input, dtype, layout });
    }
}

impl IndexCheck {
    /// The largest index among the bytes of its port, if that is too large.
    pub fn culprit(&self, bytes: &[u8]) -> Option<i64> {
        let index = largest(self.dtype, bytes, &self.layout);
        usize::try_from(index).is_ok_and(|index| index >= self.len).then_some(index)
    }

    pub fn error(&self, index: i64) -> Error {
        Error::Graph {
            op: self.op.to_string(),
            message: format!("the index {index} is past the end of {} entries", self.len),
            location: self.location.to_string(),
            bad_index: Some(index),
        }
    }
}
