//! Views, which move no data.

use std::ops::{Bound, RangeBounds};

use super::builder::{Caller, Graph, Tensor};
use super::checked::{Checked, require};
use super::ir::Operand;
use super::layout::Layout;
use super::tensor::axis_of;
use crate::dtype::{Axes, Shape, check_storable};

impl Graph {
    pub(super) fn reshaped(&self, x: Operand, shape: &Shape, at: Caller) -> Checked<Operand> {
        require!(shape.elements() == x.shape().elements(), "cannot view {} as {shape}", x.shape());
        match x.layout.reshape(shape) {
            Some(layout) => x.viewed(layout),
            None => self.copy(x, at)?.viewed(Layout::contiguous(shape)),
        }
    }
}

impl Tensor<'_> {
    /// The same elements in the same order under another shape: a view if strides can express
    /// it, and otherwise a copy. One extent may be [`Shape::INFER`].
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let x = g.input("x", DType::F32, [2, 3, 4]);
    /// assert_eq!(x.reshape([vkgraph::Shape::INFER, 4]).shape()[..], [6, 4]);
    /// ```
    #[track_caller]
    pub fn reshape(self, shape: impl Into<Shape>) -> Self {
        self.graph.build("reshape", |at| {
            let x = self.operand()?;
            let shape = shape.into().inferred(x.shape())?;
            self.graph.reshaped(x, &shape, at)
        })
    }

    /// A view whose axis `i` is this tensor's axis `order[i]`.
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let x = g.input("x", DType::F32, [2, 3, 4]);
    /// assert_eq!(x.permute([2, 0, 1]).shape()[..], [4, 2, 3]);
    /// ```
    #[track_caller]
    pub fn permute(self, order: impl AsRef<[usize]>) -> Self {
        self.graph.build("permute", |_| {
            let (x, order) = (self.operand()?, order.as_ref());
            let rank = x.shape().len();
            require!(
                order.len() == rank && (0..rank).all(|axis| order.contains(&axis)),
                "{order:?} is not an order of the axes of {}",
                x.shape()
            );
            x.viewed(x.layout.permute(order))
        })
    }

    /// A view with two axes exchanged.
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let x = g.input("x", DType::F32, [2, 3, 4]);
    /// assert_eq!(x.transpose(-1, -2).shape()[..], [2, 4, 3]);
    /// ```
    #[track_caller]
    pub fn transpose(self, a: isize, b: isize) -> Self {
        self.graph.build("transpose", |_| {
            let x = self.operand()?;
            let mut order: Axes = (0..x.shape().len()).collect();
            order.swap(axis_of(x.shape(), a)?, axis_of(x.shape(), b)?);
            x.viewed(x.layout.permute(&order))
        })
    }

    /// A view of a range along one axis. The range must lie inside the tensor.
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let x = g.input("x", DType::F32, [2, 3, 4]);
    /// assert_eq!(x.slice(1, 1..).shape()[..], [2, 2, 4]);
    /// ```
    #[track_caller]
    pub fn slice(self, axis: isize, range: impl RangeBounds<usize>) -> Self {
        self.slice_by(axis, range, 1)
    }

    /// Like [`slice`](Self::slice), taking every `step`th position.
    #[track_caller]
    pub fn slice_by(self, axis: isize, range: impl RangeBounds<usize>, step: usize) -> Self {
        self.graph.build("slice", |_| {
            let x = self.operand()?;
            let axis = axis_of(x.shape(), axis)?;
            let start = match range.start_bound() {
                Bound::Included(&start) => start,
                Bound::Excluded(&before) => before.saturating_add(1),
                Bound::Unbounded => 0,
            };
            let end = match range.end_bound() {
                Bound::Included(&last) => last.saturating_add(1),
                Bound::Excluded(&end) => end,
                Bound::Unbounded => x.shape()[axis],
            };
            require!(
                start <= end && end <= x.shape()[axis],
                "{start}..{end} is backwards or outside axis {axis} of {}",
                x.shape()
            );
            require!(step > 0, "the step is 0");
            x.viewed(x.layout.slice(axis, start..end, step))
        })
    }

    /// A view that repeats axes of extent 1, and adds axes in front.
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let bias = g.input("bias", DType::F32, [4]);
    /// assert_eq!(bias.broadcast_to([3, 4]).shape()[..], [3, 4]);
    /// ```
    #[track_caller]
    pub fn broadcast_to(self, shape: impl Into<Shape>) -> Self {
        self.graph.build("broadcast_to", |_| self.operand()?.broadcast(&shape.into()))
    }

    /// A view of sliding windows of `len` elements, as PyTorch's `unfold` gives.
    ///
    /// `axis` then counts the windows, which start `step` apart. A new last axis goes through each,
    /// in steps of `dilation`.
    #[track_caller]
    pub fn windows(self, axis: isize, len: usize, step: usize, dilation: usize) -> Self {
        self.graph.build("windows", |_| {
            let x = self.operand()?;
            let axis = axis_of(x.shape(), axis)?;
            require!(len.min(step).min(dilation) > 0, "a length, step or dilation is 0");
            let reach = (len - 1).saturating_mul(dilation);
            require!(
                reach < x.shape()[axis],
                "a window of {len} in steps of {dilation} does not fit axis {axis} of {}",
                x.shape()
            );
            let starts = x.layout.slice(axis, 0..x.shape()[axis] - reach, step);
            let within = x.layout.slice(axis, 0..reach + 1, dilation);
            x.viewed(Layout::from_axes(starts.axes().chain(within.axes().nth(axis)), starts.offset))
        })
    }

    /// A view with any strides, as PyTorch's `as_strided` gives. They and the offset count this
    /// tensor's elements in row-major order, and the view must stay within those. A view of
    /// quantized data consists of whole rows.
    #[track_caller]
    pub fn as_strided(
        self,
        shape: impl Into<Shape>,
        strides: impl AsRef<[usize]>,
        offset: usize,
    ) -> Self {
        self.graph.build("as_strided", |at| {
            let (x, shape, strides) = (self.operand()?, shape.into(), strides.as_ref());
            require!(strides.len() == shape.len(), "the strides {strides:?} do not fit {shape}");
            if x.dtype.is_quantized() {
                let mut steps = strides.iter().rev().skip(1).chain([&offset]);
                let keeps_rows = x.layout.is_contiguous()
                    && steps.all(|step| step.is_multiple_of(x.shape().row_len()));
                require!(keeps_rows, "cast {} to F32 first", x.describe());
            }
            check_storable(x.dtype, &shape)?;
            let axes = || shape.iter().copied().zip(strides.iter().copied());
            let reaches =
                axes().map(|(extent, stride)| extent.saturating_sub(1).saturating_mul(stride));
            let last = reaches.fold(offset, usize::saturating_add);
            let is_inside = last < x.shape().elements() || shape.contains(&0);
            require!(is_inside, "element {last} is outside {}", x.shape());
            let x = if x.layout.is_contiguous() { x } else { self.graph.copy(x, at)? };
            x.viewed(Layout::from_axes(axes(), x.layout.offset.saturating_add(offset)))
        })
    }

    /// A packed copy; of a view of state, a snapshot. Ops read any view, so none needs this.
    #[track_caller]
    pub fn contiguous(self) -> Self {
        self.graph.build("contiguous", |at| self.graph.copy(self.operand()?, at))
    }
}
