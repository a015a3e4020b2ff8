//! What a tensor says about itself.

use std::fmt;

use super::builder::{Graph, Tensor};
use super::checked::{Checked, require};
use super::ir::{Operand, Role};
use super::prim::Op;
use crate::dtype::{DType, Shape};

impl<'g> Tensor<'g> {
    pub(crate) fn operand(self) -> Checked<Operand> {
        self.graph.operand(self)
    }

    /// Applies a primitive whose only operand is `X`.
    #[track_caller]
    pub(super) fn apply(self, op: impl Into<Op>) -> Self {
        let op = op.into();
        self.graph.build(op.name(), |at| self.graph.add(op, vec![(Role::X, self.operand()?)], at))
    }

    /// The graph that it belongs to.
    pub fn graph(self) -> &'g Graph {
        self.graph
    }

    /// A copy of its graph, in which it is an output.
    pub(crate) fn graph_with_output(self, name: &str) -> Graph {
        let copy = Graph { builder: self.graph.builder.clone() };
        copy.output(name, Tensor { graph: &copy, view: self.view });
        copy
    }

    /// Its extents. After a building error there are none; [`extent`](Self::extent) is safe then.
    pub fn shape(self) -> Shape {
        self.with_view(|operand| operand.shape().clone()).unwrap_or_default()
    }

    /// Its element type.
    pub fn dtype(self) -> DType {
        if self.is_bool() { DType::Bool } else { self.stored_dtype() }
    }

    /// The same, but for `Bool` the type in which the 0 or 1 is held.
    pub(crate) fn stored_dtype(self) -> DType {
        self.with_view(|operand| operand.dtype).unwrap_or(DType::F32)
    }

    /// The extent of one axis. An axis that does not exist is a building error, and gives 1.
    #[track_caller]
    pub fn extent(self, axis: isize) -> usize {
        self.resolve_axis("extent", axis).map_or(1, |axis| self.shape()[axis])
    }

    /// Counts `axis` from the front, or records a building error of `op`.
    #[track_caller]
    pub(crate) fn resolve_axis(self, op: &'static str, axis: isize) -> Option<usize> {
        self.resolve_axis_in(&self.shape(), op, axis)
    }

    /// The same for an axis of another shape.
    #[track_caller]
    pub(crate) fn resolve_axis_in(
        self,
        shape: &Shape,
        op: &'static str,
        axis: isize,
    ) -> Option<usize> {
        let resolved = axis_of(shape, axis);
        if let Err(message) = &resolved {
            let _ = self.graph.build(op, |_| Err(message.clone()));
        }
        resolved.ok()
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {})", self.dtype(), self.shape())
    }
}

pub(super) fn axis_of(shape: &Shape, axis: isize) -> Checked<usize> {
    let from_front = if axis < 0 { axis + shape.len() as isize } else { axis };
    require!((0..shape.len() as isize).contains(&from_front), "{shape} has no axis {axis}");
    Ok(from_front as usize)
}
