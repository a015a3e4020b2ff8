//! Strided views: where each element of a tensor lies in the value that it views.

use std::ops::Range;

use crate::dtype::{Axes, Shape, ShortVec};

/// Maps a position in `shape` to the element `offset + Σ position × stride`.
///
/// So that equal views compare equal, axes of extent 1 have stride 0, and all of an empty view's
/// strides and its offset are 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub shape: Shape,
    pub strides: Axes,
    pub offset: usize,
}

/// A run of neighbouring axes that steps through memory like one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Run {
    pub extent: usize,
    pub stride: usize,
}

impl Layout {
    pub fn from_axes(axes: impl IntoIterator<Item = (usize, usize)>, offset: usize) -> Self {
        let (mut extents, mut strides) = (Axes::default(), Axes::default());
        for (extent, stride) in axes {
            extents.push(extent);
            strides.push(if extent == 1 { 0 } else { stride });
        }
        let mut layout = Self { shape: Shape(extents), strides, offset };
        if layout.is_empty() {
            layout.strides.fill(0);
            layout.offset = 0;
        }
        layout
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.shape.is_void()
    }

    /// The view without the repetitions of its broadcast axes.
    pub fn distinct(&self) -> Self {
        let once =
            |(extent, stride)| (if stride == 0 { usize::min(extent, 1) } else { extent }, stride);
        Self::from_axes(self.axes().map(once), self.offset)
    }

    /// Each axis's extent and stride.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + '_ {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    #[inline]
    pub fn contiguous(shape: &Shape) -> Self {
        let (mut strides, mut inner) = (shape.0.clone(), usize::from(!shape.is_void()));
        for (stride, &extent) in strides.iter_mut().zip(shape.iter()).rev() {
            *stride = if extent == 1 { 0 } else { inner };
            inner = inner.saturating_mul(extent);
        }
        Self { shape: shape.clone(), strides, offset: 0 }
    }

    /// The fewest axes that visit the same elements in the same order, outermost first.
    pub fn runs(&self) -> ShortVec<Run, 4> {
        let (mut runs, is_empty) = (ShortVec::<Run, 4>::default(), self.is_empty());
        for (extent, stride) in self.axes().filter(|&(extent, _)| extent > 1 && !is_empty) {
            match runs.last_mut() {
                Some(outer) if outer.stride == extent * stride => {
                    *outer = Run { extent: outer.extent * extent, stride };
                }
                _ => runs.push(Run { extent, stride }),
            }
        }
        runs
    }

    /// Whether the elements follow one another from `offset` on.
    pub fn is_contiguous(&self) -> bool {
        matches!(self.runs()[..], [] | [Run { stride: 1, .. }])
    }

    /// Whether both visit the same elements in the same order.
    pub fn same_order(&self, other: &Self) -> bool {
        self == other || self.offset == other.offset && self.runs() == other.runs()
    }

    /// Whether an element may be visited twice: some axis steps into what the finer ones cover.
    pub fn may_overlap(&self) -> bool {
        let mut runs = self.runs();
        runs.sort_by_key(|run| run.stride);
        let cover = |covered: usize, run: &Run| {
            (run.stride >= covered).then(|| covered + (run.extent - 1) * run.stride)
        };
        runs.iter().try_fold(1, cover).is_none()
    }

    /// From the first element to just past the last.
    pub fn span(&self) -> Range<usize> {
        if self.is_empty() {
            return 0..0;
        }
        let reach: usize = self.axes().map(|(extent, stride)| (extent - 1) * stride).sum();
        self.offset..self.offset + reach + 1
    }

    /// Where the element with this row-major index lies.
    pub fn locate(&self, mut index: usize) -> usize {
        let mut at = self.offset;
        for (extent, stride) in self.axes().rev() {
            at += index % extent * stride;
            index /= extent;
        }
        at
    }

    /// The view of each row's first element.
    pub fn row_starts(&self) -> Self {
        Self::from_axes(self.axes().take(self.shape.len().saturating_sub(1)), self.offset)
    }

    /// Axis `i` of the result is axis `order[i]` of this view.
    pub fn permute(&self, order: &[usize]) -> Self {
        let axes = order.iter().map(|&axis| (self.shape[axis], self.strides[axis]));
        Self::from_axes(axes, self.offset)
    }

    /// Every `step`th position of `range` along `axis`.
    pub fn slice(&self, axis: usize, range: Range<usize>, step: usize) -> Self {
        let stride = self.strides[axis];
        let sliced = (range.len().div_ceil(step), stride * step.min(range.len()));
        let axes = self.axes().enumerate().map(|(i, kept)| if i == axis { sliced } else { kept });
        Self::from_axes(axes, self.offset + range.start * stride)
    }

    pub fn broadcast_to(&self, shape: &Shape) -> Option<Self> {
        let added = shape.len().checked_sub(self.shape.len())?;
        let strides = std::iter::repeat_n(0, added).chain(self.strides.iter().copied());
        (self.shape.broadcast(shape)? == *shape)
            .then(|| Self::from_axes(shape.iter().copied().zip(strides), self.offset))
    }

    /// This is a view of a packed copy of `source`. Gives a view, of some shape, that visits the
    /// same elements in the same order without the copy, if strides can express that.
    pub fn through(&self, source: &Self) -> Option<Self> {
        // An index into the copy has a digit for each run of the source, innermost first. Steps add
        // up like strides as long as no digit carries.
        let mut runs = source.runs();
        runs.reverse();
        let digits = |mut index: usize| -> Axes {
            let digit = |run: &Run| {
                let digit = index % run.extent;
                index /= run.extent;
                digit
            };
            runs.iter().map(digit).collect()
        };
        let distance = |digits: &Axes| -> usize {
            digits.iter().zip(&runs).map(|(digit, run)| digit * run.stride).sum()
        };
        let mut reach = digits(self.offset);
        let offset = source.offset + distance(&reach);
        let mut axes = ShortVec::<_, 4>::default();
        for Run { mut extent, mut stride } in self.runs().iter().copied().rev() {
            while extent > 1 {
                let step = digits(stride);
                let lowest = step.iter().zip(&runs).find(|(digit, _)| **digit > 0);
                let turn = lowest.map(|(digit, run)| run.extent / digit);
                let part = turn.filter(|&it| it > 1 && extent.is_multiple_of(it)).unwrap_or(extent);
                reach.iter_mut().zip(&step).for_each(|(reach, digit)| *reach += (part - 1) * digit);
                axes.push((part, distance(&step)));
                (extent, stride) = (extent / part, stride * part);
            }
        }
        let carries = reach.iter().zip(&runs).any(|(&reach, run)| reach >= run.extent);
        (!carries).then(|| Self::from_axes(axes.iter().copied().rev(), offset))
    }

    /// The same elements in the same order under another shape, if strides can express that.
    pub fn reshape(&self, shape: &Shape) -> Option<Self> {
        if self.shape == *shape {
            return Some(self.clone());
        }
        if self.is_empty() || shape.is_void() {
            return (self.is_empty() && shape.is_void()).then(|| Self::contiguous(shape));
        }
        let runs = self.runs();
        let mut runs = runs.iter().copied();
        let mut left = Run { extent: 1, stride: 0 };
        let mut axes = ShortVec::<_, 4>::default();
        for &extent in shape.iter() {
            if left.extent == 1 && extent > 1 {
                left = runs.next()?;
            }
            if !left.extent.is_multiple_of(extent) {
                return None;
            }
            left.extent /= extent;
            axes.push((extent, left.extent * left.stride));
        }
        (left.extent == 1 && runs.next().is_none())
            .then(|| Self::from_axes(axes.iter().copied(), self.offset))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn visited(layout: &Layout) -> Vec<usize> {
        (0..layout.shape.elements()).map(|index| layout.locate(index)).collect()
    }

    #[test]
    fn a_transpose_cannot_be_flattened_but_can_be_split() {
        let transposed = Layout::contiguous(&[4, 6].into()).permute(&[1, 0]);
        assert_eq!(transposed.reshape(&[24].into()), None);
        let split = transposed.reshape(&[2, 3, 1, 4].into()).unwrap();
        assert_eq!(split.strides[..], [3, 1, 0, 6]);
    }

    proptest! {
        #[test]
        fn a_view_through_another_finds_the_same_elements(
            source in prop::collection::vec((1..5usize, 0..30usize), 0..4),
            view in prop::collection::vec((1..7usize, 0..9usize), 0..3),
            offset in 0..9usize,
        ) {
            let (source, view) = (Layout::from_axes(source, 3), Layout::from_axes(view, offset));
            let whole = Layout::contiguous(&[source.shape.elements()].into());
            prop_assert!(whole.through(&source).is_some_and(|it| it.same_order(&source)));
            let is_inside = view.span().end <= source.shape.elements();
            if is_inside && let Some(direct) = view.through(&source) {
                let indirect = visited(&view).into_iter().map(|index| source.locate(index));
                prop_assert_eq!(visited(&direct), indirect.collect::<Vec<_>>());
            }
        }

        #[test]
        fn reshape_keeps_the_order(
            extents in prop::array::uniform3(1..5usize),
            order in Just(vec![0, 1, 2]).prop_shuffle(),
            step in 1..3usize,
            target in Just(vec![0, 1, 2]).prop_shuffle(),
        ) {
            let whole = Layout::contiguous(&extents.into()).permute(&order);
            let view = whole.slice(1, 0..whole.shape[1], step);
            let [a, b, c] = [0, 1, 2].map(|axis| view.shape[target[axis]]);
            for shape in [Shape::from([a, b, c]), [a * b, c].into(), [a * b * c].into()] {
                if let Some(reshaped) = view.reshape(&shape) {
                    prop_assert_eq!(visited(&reshaped), visited(&view));
                    prop_assert!(reshaped.same_order(&view));
                } else {
                    prop_assert!(!view.is_contiguous());
                }
            }
        }
    }
}
