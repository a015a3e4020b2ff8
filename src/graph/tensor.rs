//! The handle through which ops are called.

use std::fmt;

use super::ir::Operand;
use super::{Checked, Graph, require};
use crate::dtype::{DType, Shape};

/// A tensor in a [`Graph`]: a handle that is free to copy, with the ops as methods and operators.
///
/// Shapes are outermost first and broadcast as in NumPy. A negative axis counts from the end.
/// Sums accumulate in `f32`, and every op but the elementwise ones gives `F32`.
#[derive(Clone, Copy)]
#[must_use = "a tensor is computed only if it reaches an output or a state write"]
pub struct Tensor<'g> {
    pub(super) graph: &'g Graph,
    /// `None` once the graph has an error.
    pub(super) view: Option<usize>,
}

impl<'g> Tensor<'g> {
    pub(super) fn failed(graph: &'g Graph) -> Self {
        Self { graph, view: None }
    }

    pub(super) fn with_view<T>(self, look: impl FnOnce(&Operand) -> T) -> Option<T> {
        self.view.map(|view| look(&self.graph.builder.borrow().views[view]))
    }

    pub(crate) fn operand(self) -> Checked<Operand> {
        self.graph.operand(self)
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
        let resolved = axis_of(&self.shape(), axis);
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

impl Operand {
    /// Its type and shape, for a message.
    pub(crate) fn describe(&self) -> String {
        format!("{} {}", self.dtype, self.shape())
    }

    pub(super) fn floats(self, what: &str) -> Checked<Self> {
        require!(self.dtype.is_float(), "{what} must be a float type, not {}", self.describe());
        Ok(self)
    }

    pub(super) fn floats_or_blocks(self, what: &str) -> Checked<Self> {
        if self.dtype.is_encoded() { Ok(self) } else { self.floats(what) }
    }

    pub(super) fn integers(self, what: &str) -> Checked<Self> {
        require!(self.dtype == DType::I32, "{what} must be I32, not {}", self.describe());
        Ok(self)
    }

    pub(super) fn extents<const RANK: usize>(&self, what: &str) -> Checked<[usize; RANK]> {
        <[usize; RANK]>::try_from(&self.shape()[..])
            .map_err(|_| format!("{what} must have {RANK} axes, not the shape {}", self.shape()))
    }

    pub(super) fn broadcast(&self, shape: &Shape) -> Checked<Self> {
        let layout = self.layout.broadcast_to(shape);
        self.viewed(layout.ok_or_else(|| format!("cannot broadcast {} to {shape}", self.shape()))?)
    }
}
