//! Views, which move no data, and the copies that make or join contiguous tensors.

use std::ops::{Bound, RangeBounds};
use std::panic::Location;

use super::ir::{Node, Op, Operand, Role, ValueType};
use super::layout::Layout;
use super::tensor::axis_of;
use super::{Checked, Graph, Tensor, require};
use crate::dtype::{Axes, DType, Shape, check_storable};

impl Operand {
    /// Another view of the same value.
    pub(super) fn viewed(&self, layout: Layout) -> Checked<Self> {
        let keeps_rows =
            layout.shape.last() == self.shape().last() && layout.strides.last() == Some(&1);
        require!(
            keeps_rows || !self.dtype.is_quantized(),
            "a view of {} must keep its rows whole, but has the shape {}; cast it to F32 first",
            self.describe(),
            layout.shape
        );
        check_storable(self.dtype, &layout.shape)?;
        Ok(self.with_layout(layout))
    }
}

impl Graph {
    pub(super) fn reshaped(
        &self,
        x: Operand,
        shape: &Shape,
        at: &'static Location<'static>,
    ) -> Checked<Operand> {
        require!(shape.elements() == x.shape().elements(), "cannot view {} as {shape}", x.shape());
        match x.layout.reshape(shape) {
            Some(layout) => x.viewed(layout),
            None => self.copy(x, at)?.viewed(Layout::contiguous(shape)),
        }
    }

    /// Joins tensors of one type along `axis`. All their other extents must agree.
    #[track_caller]
    pub fn concat(&self, parts: &[Tensor<'_>], axis: isize) -> Tensor<'_> {
        self.build("concat", |at| {
            // Flags that are held in differing types meet in one.
            let are_flags = parts.iter().all(|part| part.is_bool());
            let held = |x: &Tensor<'_>| match parts[0].stored_dtype() {
                DType::Bool if are_flags => self.operand(x.to(DType::I32)),
                dtype if are_flags => self.operand(x.to(dtype)),
                _ => self.operand(*x),
            };
            let parts: Vec<_> = parts.iter().map(held).collect::<Checked<_>>()?;
            let first = parts.first().ok_or("there is nothing to join")?;
            let axis = axis_of(first.shape(), axis)?;
            require!(!first.dtype.is_encoded(), "cast {} to F32 first", first.describe());
            if parts.len() == 1 && self.is_computed_whole(first) {
                return Ok(first.clone());
            }
            let mut output = ValueType { dtype: first.dtype, shape: first.shape().clone() };
            for part in &parts[1..] {
                let (a, b) = (first.shape(), part.shape());
                let fits = a.len() == b.len() && (0..a.len()).all(|i| i == axis || a[i] == b[i]);
                require!(
                    fits && part.dtype == first.dtype,
                    "cannot join {} and {} along axis {axis}",
                    first.describe(),
                    part.describe()
                );
                output.shape.0[axis] = output.shape[axis].saturating_add(b[axis]);
            }
            let inputs = (0..).map(Role::Part).zip(parts).collect();
            self.push(Node::new(Op::Concat { axis }, inputs, output, at))
        })
    }
}

impl Tensor<'_> {
    /// The same elements in the same order under another shape: a view if strides can express
    /// it, and otherwise a copy. One extent may be [`Shape::INFER`].
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// assert_eq!(g.arange(6).reshape([2, vkgraph::Shape::INFER]).shape()[..], [2, 3]);
    /// ```
    #[track_caller]
    pub fn reshape(self, shape: impl Into<Shape>) -> Self {
        self.graph.build("reshape", |at| {
            self.graph.reshaped(self.operand()?, &shape.into().inferred(&self.shape())?, at)
        })
    }

    /// A view whose axis `i` is this tensor's axis `order[i]`.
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
    #[track_caller]
    pub fn transpose(self, a: isize, b: isize) -> Self {
        self.graph.build("transpose", |_| {
            let x = self.operand()?;
            let mut order: Axes = (0..x.shape().len()).collect();
            order.swap(axis_of(x.shape(), a)?, axis_of(x.shape(), b)?);
            x.viewed(x.layout.permute(&order))
        })
    }

    /// A view of a range along one axis. The range must lie inside the tensor and not be empty.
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
                start < end && end <= x.shape()[axis],
                "{start}..{end} is empty or outside axis {axis} of {}",
                x.shape()
            );
            require!(step > 0, "the step is 0");
            x.viewed(x.layout.slice(axis, start..end, step))
        })
    }

    /// A view that repeats axes of extent 1, and adds axes in front.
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
    /// tensor's elements in row-major order, and the view must stay within those.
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
            require!(!x.dtype.is_quantized(), "cast {} to F32 first", x.describe());
            check_storable(x.dtype, &shape)?;
            let axes = || shape.iter().copied().zip(strides.iter().copied());
            let reaches = axes().map(|(extent, stride)| (extent - 1).saturating_mul(stride));
            let last = reaches.fold(offset, usize::saturating_add);
            require!(last < x.shape().elements(), "element {last} is outside {}", x.shape());
            let x = if x.layout.is_contiguous() { x } else { self.graph.copy(x, at)? };
            x.viewed(Layout::from_axes(axes(), x.layout.offset + offset))
        })
    }

    /// A packed copy; of a view of state, a snapshot. Ops read any view, so none needs this.
    #[track_caller]
    pub fn contiguous(self) -> Self {
        self.graph.build("contiguous", |at| self.graph.copy(self.operand()?, at))
    }
}
