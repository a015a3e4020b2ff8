//! Copies with some elements replaced or added to. To write in place, `assign` to a view of state.

use std::cmp::Reverse;

use super::parts::position;
use super::shape::Padding;
use crate::dtype::DType;
use crate::graph::layout::Layout;
use crate::graph::{Checked, Tensor, require};

/// Equal ids are counted in `F32`, which is exact up to here.
const MAX_COUNTED_IDS: usize = 1 << 24;

impl Tensor<'_> {
    /// A copy with `values` written at the `I32` ids, as PyTorch's `scatter` gives: along axis 1,
    /// `y[i, ids[i, j, k], k] = values[i, j, k]`. `values` may also be a scalar tensor.
    ///
    /// Where an id repeats, its last value along `axis` wins, on every device. A negative id writes
    /// nothing, and one past the end fails the run.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let (ids, values) = (g.constant(&[2, 0, 2], [3]), g.constant(&[5.0_f32, 6.0, 7.0], [3]));
    /// assert_eq!(g.full([3], 1.0).scatter(0, ids, values).evaluate::<f32>()?, [6.0, 1.0, 7.0]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn scatter(self, axis: isize, ids: Self, values: Self) -> Self {
        self.scatter_rows("scatter", axis, ids, values, |x, ids, values| {
            let Runs { order, counts, last } = Runs::new(ids, x.extent(1))?;
            let winners = values.take_along_rows(order.take_along_rows(last));
            Ok(counts.gt(0).select(winners.to(x.stored_dtype()), x))
        })
    }

    /// Like [`scatter`](Self::scatter), but adds the values. Those of a repeated id are summed in
    /// the same order on every run.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let (ids, values) = (g.constant(&[2, 0, 2], [3]), g.constant(&[5.0_f32, 6.0, 7.0], [3]));
    /// let sums = g.full([3], 1.0).scatter_add(0, ids, values);
    /// assert_eq!(sums.evaluate::<f32>()?, [7.0, 1.0, 13.0]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn scatter_add(self, axis: isize, ids: Self, values: Self) -> Self {
        self.scatter_rows("scatter_add", axis, ids, values, |x, ids, values| {
            if x.stored_dtype().is_float() {
                let sums = values.floating().batched_index_add(ids, x.extent(1))?;
                return Ok((x + sums).to_float_type_of(x));
            }
            // Differences of running sums are exact for integers, even if those wrap.
            let Runs { order, counts, last } = Runs::new(ids, x.extent(1))?;
            let running = values.take_along_rows(order).cumsum(-1);
            Ok(x + (running.take_along_rows(last) - running.take_along_rows(last - counts)))
        })
    }

    /// Checks a scatter's operands, and hands them to `rule` as matrices whose rows lie along
    /// `axis`.
    #[track_caller]
    fn scatter_rows(
        self,
        op: &'static str,
        axis: isize,
        ids: Self,
        values: Self,
        rule: impl FnOnce(Self, Self, Self) -> Checked<Self>,
    ) -> Self {
        let scattered = self.graph().composite(op, || {
            let ids = ids.to_ids();
            let ((shape, at), wanted) = (self.shape_and_axis(axis)?, ids.integer_shape("ids")?);
            let (given, axes) = (values.checked_shape()?, 0..shape.len());
            require!(
                wanted.len() == shape.len()
                    && axes.clone().all(|i| i == at || wanted[i] <= shape[i]),
                "the ids {wanted} do not fit {shape} outside axis {axis}"
            );
            require!(
                given.is_empty()
                    || given.len() == wanted.len() && axes.clone().all(|i| wanted[i] <= given[i]),
                "the values {given} do not cover the ids {wanted}"
            );
            let (x, values) = (self.decoded(), values.decoded());
            require!(
                x.stored_dtype().is_float() || !values.stored_dtype().is_float(),
                "cannot write {} values into {}; cast them first",
                values.dtype(),
                x.dtype()
            );
            let values = values.fit_to_write(x.dtype())?;
            if shape.elements() == 0 || wanted.elements() == 0 {
                return Ok(x);
            }
            let values = match given.is_empty() {
                true => values.broadcast_to(&wanted),
                false => axes.clone().fold(values, |it, i| it.slice(i as isize, ..wanted[i])),
            };
            let lacking: Vec<_> =
                axes.map(|i| [0, if i == at { 0 } else { shape[i] - wanted[i] }]).collect();
            let ids = ids.pad(&lacking, Padding::Constant(-1.0));
            let values = values.pad(&lacking, Padding::Constant(0.0));
            let [x, ids, values] = [x, ids, values].map(|it| it.transpose(axis, -1));
            let matrix = |it: Self| it.reshape([it.shape().rows(), it.extent(-1)]);
            Ok(rule(matrix(x), matrix(ids), matrix(values))?.reshape(x.shape()).transpose(axis, -1))
        });
        ids.check_below(op, self.extent(axis));
        scattered
    }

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
            let mut axes: Vec<_> = layout
                .axes()
                .zip(packed.iter().copied())
                .filter(|((len, _), _)| *len > 1)
                .collect();
            axes.sort_by_key(|&((_, stride), _)| Reverse(stride));
            let mut rest = self.graph().arange(shape.elements()) - offset as i32;
            let mut source = self.graph().arange(1);
            for ((len, stride), step) in axes {
                let place = rest.floor_div(stride as i32).clamp(0, len as i32 - 1);
                (rest, source) = (rest - place * stride as i32, source + place * step as i32);
            }
            let source = rest.equals(0).select(source, -1).reshape(&shape);
            let values = values.decoded().fit_to_write(x.dtype())?;
            let values = values.reshape([window.elements()]).take(0, source);
            Ok(source.ge(0).select(values.to(x.stored_dtype()), x))
        })
    }
}

/// The runs of equal ids in each row of a matrix of ids, once that is sorted. All are `I32`.
struct Runs<'g> {
    /// The positions that sort the ids.
    order: Tensor<'g>,
    /// How often each id from 0 to `len` occurs.
    counts: Tensor<'g>,
    /// For each of those, where in `order` its run ends.
    last: Tensor<'g>,
}

impl<'g> Runs<'g> {
    fn new(ids: Tensor<'g>, len: usize) -> Checked<Self> {
        let count = ids.extent(1);
        require!(count <= MAX_COUNTED_IDS, "{count} ids in a row are more than {MAX_COUNTED_IDS}");
        let ones = ids.graph().constant(&[1.0_f32], []).broadcast_to(ids.shape());
        let counts = ones.batched_index_add(ids, len)?.cast(DType::I32);
        let last = counts.cumsum(-1) + (ids.lt(0).sum(-1) - 1);
        Ok(Self { order: ids.argsort(), counts, last })
    }
}
