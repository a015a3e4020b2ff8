//! Adding, removing, joining and splitting axes. All but `stack` give views where strides allow.

use crate::dtype::Shape;
use crate::graph::{Graph, Tensor, require};

impl Tensor<'_> {
    /// A view with a new axis of extent 1 at position `axis` of the result.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// assert_eq!(g.full([2, 3], 0.0).unsqueeze(-2).shape()[..], [2, 1, 3]);
    /// ```
    #[track_caller]
    pub fn unsqueeze(self, axis: isize) -> Self {
        let mut shape = self.shape();
        shape.0.push(1);
        let Some(axis) = self.resolve_axis_in(&shape, "unsqueeze", axis) else { return self };
        shape.0[axis..].rotate_right(1);
        self.reshape(shape)
    }

    /// A view without `axis`, if its extent is 1. As in PyTorch, any other axis stays.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// assert_eq!(g.full([2, 3], 1.0).sum(1).squeeze(1).shape()[..], [2]);
    /// ```
    #[track_caller]
    pub fn squeeze(self, axis: isize) -> Self {
        self.graph().composite_view("squeeze", || {
            let (mut shape, axis) = self.shape_and_axis(axis)?;
            if shape[axis] == 1 {
                shape.0.remove(axis);
            }
            Ok(self.reshape(shape))
        })
    }

    /// Joins the axes from `first` to `last`, both included, into one.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// assert_eq!(g.full([2, 3, 4], 0.0).flatten(1, -1).shape()[..], [2, 12]);
    /// ```
    #[track_caller]
    pub fn flatten(self, first: isize, last: isize) -> Self {
        self.graph().composite_view("flatten", || {
            let x = if self.shape().is_empty() { self.unsqueeze(0) } else { self };
            let ((shape, start), (_, end)) = (x.shape_and_axis(first)?, x.shape_and_axis(last)?);
            require!(start <= end, "axis {first} of {shape} comes after axis {last}");
            let joined = Shape::from(&shape[start..=end]).elements();
            Ok(x.reshape([&shape[..start], &[joined], &shape[end + 1..]].concat()))
        })
    }

    /// Views of `COUNT` equal parts along `axis`.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let [gate, up] = g.full([5, 8], 1.0).chunk(-1);
    /// assert_eq!((gate.silu() * up).shape()[..], [5, 4]);
    /// ```
    #[track_caller]
    pub fn chunk<const COUNT: usize>(self, axis: isize) -> [Self; COUNT] {
        self.graph().composite_view("chunk", || {
            let (shape, at) = self.shape_and_axis(axis)?;
            require!(
                COUNT > 0 && shape[at].is_multiple_of(COUNT),
                "axis {axis} of {shape} has no {COUNT} equal parts"
            );
            Ok(self.split(axis, [shape[at] / COUNT; COUNT]))
        })
    }

    /// Views of consecutive parts along `axis`, whose `sizes` add up to its extent.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let [queries, keys, values] = g.full([5, 96], 0.0).split(-1, [64, 16, 16]);
    /// assert_eq!(keys.shape()[..], [5, 16]);
    /// ```
    #[track_caller]
    pub fn split<const COUNT: usize>(self, axis: isize, sizes: [usize; COUNT]) -> [Self; COUNT] {
        self.graph().composite_view("split", || {
            let (shape, at) = self.shape_and_axis(axis)?;
            require!(
                sizes.into_iter().try_fold(0, usize::checked_add) == Some(shape[at]),
                "the sizes {sizes:?} do not add up to axis {axis} of {shape}"
            );
            let mut end = 0;
            Ok(sizes.map(|size| {
                end += size;
                self.slice(axis, end - size..end)
            }))
        })
    }

    /// Applies an op on rows along another axis.
    pub(super) fn along(self, axis: isize, op: impl FnOnce(Self) -> Self) -> Self {
        op(self.transpose(axis, -1)).transpose(axis, -1)
    }
}

impl Graph {
    /// Joins tensors of one type and shape along a new axis, at position `axis` of the result.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let (x, y) = (g.full([5], 0.0), g.full([5], 1.0));
    /// assert_eq!(g.stack(&[x, y], -1).shape()[..], [5, 2]);
    /// ```
    #[track_caller]
    pub fn stack(&self, parts: &[Tensor<'_>], axis: isize) -> Tensor<'_> {
        self.composite("stack", || {
            for part in parts {
                let (first, shape) = (parts[0].shape(), self.operand(*part)?.layout.shape);
                require!(first == shape, "cannot stack {first} and {shape}");
            }
            let parts: Vec<_> = parts.iter().map(|part| part.unsqueeze(axis)).collect();
            Ok(self.concat(&parts, axis))
        })
    }
}
