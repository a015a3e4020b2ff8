//! Writing a window of a copy. To write in place, `assign` to a view of state.

use std::cmp::Reverse;

use super::position;
use crate::graph::layout::Layout;
use crate::graph::{Tensor, require};

impl Tensor<'_> {
    /// A copy in which `values` replace the view that [`as_strided`](Self::as_strided) gives for
    /// their shape. The view must not overlap itself.
    #[track_caller]
    pub fn as_strided_scatter(
        self,
        values: Self,
        strides: impl AsRef<[usize]>,
        offset: usize,
    ) -> Self {
        self.graph().composite("as_strided_scatter", || {
            let (shape, window) = (self.checked_shape()?, values.checked_shape()?);
            let (x, strides) = (self.decoded(), strides.as_ref());
            x.as_strided(&window, strides, offset).checked_shape()?;
            let layout =
                Layout::from_axes(window.iter().copied().zip(strides.iter().copied()), offset);
            require!(!layout.may_overlap(), "the strides {strides:?} make {window} overlap itself");
            position(shape.elements())?;

            // Each element finds its place in the window by long division, from the widest stride.
            let packed = Layout::contiguous(&window).strides;
            let mut axes: Vec<_> =
                layout.axes().zip(packed).filter(|((len, _), _)| *len > 1).collect();
            axes.sort_by_key(|&((_, stride), _)| Reverse(stride));
            let mut rest = self.graph().arange(shape.elements()) - offset as i32;
            let mut source = self.graph().arange(1);
            for ((len, stride), step) in axes {
                let place = rest.floor_div(stride as i32).clamp(0, len as i32 - 1);
                (rest, source) = (rest - place * stride as i32, source + place * step as i32);
            }
            let source = rest.equals(0).select(source, -1).reshape(&shape);
            let values = values.decoded().reshape([window.elements()]).take(0, source);
            Ok(source.ge(0).select(values.to(x.stored_dtype()), x))
        })
    }
}
