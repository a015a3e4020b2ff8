//! Ops that are made of other ops, and report errors as one.

use std::panic::Location;

use super::builder::{Graph, Tensor};
use super::checked::Checked;
use crate::dtype::Shape;

/// What a composite op returns.
pub(crate) trait Results<'g> {
    fn failed(graph: &'g Graph) -> Self;

    /// With a copy in place of each view of state.
    fn snapshot(self) -> Self;
}

impl Results<'_> for () {
    fn failed(_: &Graph) {}

    fn snapshot(self) {}
}

impl<'g> Results<'g> for Tensor<'g> {
    fn failed(graph: &'g Graph) -> Self {
        Tensor::failed(graph)
    }

    fn snapshot(self) -> Self {
        if self.operand().is_ok_and(|x| self.graph.is_state(&x)) { self.contiguous() } else { self }
    }
}

impl<'g, A: Results<'g>, B: Results<'g>> Results<'g> for (A, B) {
    fn failed(graph: &'g Graph) -> Self {
        (A::failed(graph), B::failed(graph))
    }

    fn snapshot(self) -> Self {
        (self.0.snapshot(), self.1.snapshot())
    }
}

impl<'g, A: Results<'g>, B: Results<'g>, C: Results<'g>> Results<'g> for (A, B, C) {
    fn failed(graph: &'g Graph) -> Self {
        (A::failed(graph), B::failed(graph), C::failed(graph))
    }

    fn snapshot(self) -> Self {
        (self.0.snapshot(), self.1.snapshot(), self.2.snapshot())
    }
}

impl<'g, T: Results<'g>, const COUNT: usize> Results<'g> for [T; COUNT] {
    fn failed(graph: &'g Graph) -> Self {
        std::array::from_fn(|_| T::failed(graph))
    }

    fn snapshot(self) -> Self {
        self.map(T::snapshot)
    }
}

impl Graph {
    /// Runs a rule that calls other ops. Their nodes get the caller's line, and their errors the
    /// name `op`. Of nested composites, the outermost counts.
    ///
    /// A tensor has no shape after an error, so a rule reads shapes with [`Tensor::dims`] or
    /// [`Tensor::checked_shape`], and leaves when they fail.
    ///
    /// A rule with nothing to do may return its operand, as `pad` by 0 does. If that is state, the
    /// result is a copy, which later writes do not change.
    #[track_caller]
    pub(crate) fn composite<'g, T: Results<'g>>(
        &'g self,
        op: &'static str,
        rule: impl FnOnce() -> Checked<T>,
    ) -> T {
        self.composite_view(op, || rule().map(T::snapshot))
    }

    /// The same for an op that is documented to give views.
    #[track_caller]
    pub(crate) fn composite_view<'g, T: Results<'g>>(
        &'g self,
        op: &'static str,
        rule: impl FnOnce() -> Checked<T>,
    ) -> T {
        if self.builder.borrow().failure.is_some() {
            return T::failed(self);
        }
        let outer = self.builder.borrow().composite;
        self.builder.borrow_mut().composite = outer.or(Some((op, Location::caller())));
        let results = rule().unwrap_or_else(|message| {
            let _ = self.build(op, |_| Err(message));
            T::failed(self)
        });
        self.builder.borrow_mut().composite = outer;
        results
    }
}

impl Tensor<'_> {
    pub(crate) fn checked_shape(self) -> Checked<Shape> {
        Ok(self.operand()?.layout.shape)
    }

    /// The extents of a tensor that must have `RANK` axes. `what` names it in the error.
    pub(crate) fn dims<const RANK: usize>(self, what: &str) -> Checked<[usize; RANK]> {
        self.operand()?.extents(what)
    }

    /// The shape, and `axis` counted from the front.
    pub(crate) fn shape_and_axis(self, axis: isize) -> Checked<(Shape, usize)> {
        let shape = self.checked_shape()?;
        let axis = super::tensor::axis_of(&shape, axis)?;
        Ok((shape, axis))
    }
}
