//! The maximum or the mean of sliding windows.

use super::conv::Conv;
use super::parts::{entry_for, first_listed_axis, position, require_nonempty};
use super::shape::Padding;
use crate::dtype::{DType, Shape};
use crate::graph::{Checked, Tensor, require};

/// The most taps that are compared one by one, in a single pass over all axes or in one for each.
const MAX_TAPS_AT_ONCE: usize = 9;
const MAX_TAPS_OF_AN_AXIS: usize = 32;

/// The windows of [`Tensor::max_pool`] and [`Tensor::avg_pool`], on the last one to three axes.
///
/// Each list has one entry for all those axes, or one for each. The defaults are PyTorch's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Pool {
    size: Vec<usize>,
    stride: Vec<usize>,
    padding: Vec<usize>,
    counts_padding: bool,
}

#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    size: usize,
    stride: usize,
    padding: usize,
}

impl Pool {
    /// Windows side by side, with an extent for each pooled axis.
    pub fn new(size: impl AsRef<[usize]>) -> Self {
        let size = size.as_ref().to_vec();
        Self { stride: size.clone(), size, padding: vec![0], counts_padding: true }
    }

    /// The step between neighbouring windows.
    pub fn stride(self, stride: impl AsRef<[usize]>) -> Self {
        Self { stride: stride.as_ref().into(), ..self }
    }

    /// How far windows reach past each end of the input. It must be less than their size.
    pub fn padding(self, padding: impl AsRef<[usize]>) -> Self {
        Self { padding: padding.as_ref().into(), ..self }
    }

    /// Whether a mean counts padding as zeros, as it does by default, or leaves it out.
    pub fn counts_padding(self, counts_padding: bool) -> Self {
        Self { counts_padding, ..self }
    }

    /// The axes of `shape` that are not pooled, and those that are.
    fn axes<'a>(&self, shape: &'a Shape) -> Checked<(&'a [usize], Vec<Axis>)> {
        let rank = self.size.len();
        require!((1..=3).contains(&rank), "the window {:?} must have 1, 2 or 3 axes", self.size);
        let (outer, lens) = shape.split_at(first_listed_axis(shape, rank)?);
        require_nonempty("the pooled axes", lens)?;
        let axis = |(i, &len): (usize, &usize)| {
            let entry = |name: &str, list: &[usize]| entry_for(name, list, i, rank);
            let (size, stride) =
                (entry("the window", &self.size)?, entry("the stride", &self.stride)?);
            let padding = entry("the padding", &self.padding)?;
            require!(size > 0 && stride > 0, "a window's size or stride is 0");
            require!(padding < size, "the padding {padding} is not less than the window's {size}");
            require!(
                size <= len + 2 * padding,
                "a window of {size} reaches past the padded {shape}"
            );
            Ok(Axis { len, size, stride, padding })
        };
        Ok((outer, lens.iter().enumerate().map(axis).collect::<Checked<_>>()?))
    }
}

/// The best values so far, and where in the input they stand.
type Candidates<'g> = [Tensor<'g>; 2];

/// The first of the largest. Unlike `maximum`, it gives a tie's whole gradient to that one.
fn first_largest<'g>(taps: impl Iterator<Item = Candidates<'g>>) -> Checked<Candidates<'g>> {
    let best = taps.reduce(|[best, best_at], [tap, tap_at]| {
        let keeps = best.equals(best).select(tap.le(best), 1);
        [keeps.select(best, tap), keeps.select(best_at, tap_at)]
    });
    best.ok_or_else(|| "a window is empty".to_owned())
}

/// Pools the axes from `first` on.
fn pooled<'g>(candidates: Candidates<'g>, first: usize, axes: &[Axis]) -> Checked<Candidates<'g>> {
    let tap = |mut number: usize| {
        let mut tap = candidates;
        for (i, &Axis { size, stride, .. }) in axes.iter().enumerate().rev() {
            let (axis, start) = ((first + i) as isize, number % size);
            let starts = candidates[0].extent(axis).saturating_sub(size) + 1;
            tap = tap.map(|x| x.slice_by(axis, start..start + starts, stride));
            number /= size;
        }
        tap
    };
    let taps = axes.iter().map(|axis| axis.size).collect::<Shape>().elements();
    match *axes {
        [Axis { size, stride, .. }] if size > MAX_TAPS_OF_AN_AXIS => {
            let [values, places] = candidates.map(|x| x.windows(first as isize, size, stride, 1));
            let (best, at) = values.top_k(1);
            Ok([best, places.take_along_rows(at)].map(|x| x.squeeze(-1)))
        }
        // Rows first, so that the first of the largest in row-major order still wins.
        [outer, _, ..] if taps > MAX_TAPS_AT_ONCE => {
            pooled(pooled(candidates, first + 1, &axes[1..])?, first, &[outer])
        }
        _ => first_largest((0..taps).map(tap)),
    }
}

impl Tensor<'_> {
    /// The largest value of each window of a float tensor, and its `I32` row-major position among
    /// the pooled axes. Positions cost nothing unless they are used.
    ///
    /// NaN counts as the largest value, the first wins a tie, and padding never wins.
    ///
    /// ```
    /// use vkgraph::Pool;
    /// # let g = vkgraph::Graph::new();
    /// let (largest, _) = g.constant(&[1.0_f32, 4.0, 3.0, 2.0], [4]).max_pool(&Pool::new([2]));
    /// assert_eq!(largest.evaluate::<f32>()?, [4.0, 3.0]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn max_pool(self, pool: &Pool) -> (Self, Self) {
        self.graph().composite("max_pool", || {
            let shape = self.checked_shape()?;
            let (outer, axes) = pool.axes(&shape)?;
            require!(
                self.stored_dtype().is_float(),
                "the input must be a float type, not {}",
                self.stored_dtype()
            );
            let plane = Shape::from(&shape[outer.len()..]);
            position(plane.elements())?;
            let places = self.graph().arange(plane.elements()).reshape(&plane);
            // A window that reaches into the padding also holds the edge, so copies of the edge can pad.
            let amounts: Vec<_> = axes.iter().map(|axis| [axis.padding; 2]).collect();
            let [values, places] = [self, places].map(|x| x.pad(&amounts, Padding::Replicate));
            let candidates = [values, places.broadcast_to(values.shape())];
            let [best, at] = pooled(candidates, outer.len(), &axes)?;
            Ok((best.to(DType::F32), at))
        })
    }

    /// The mean of each window.
    ///
    /// ```
    /// use vkgraph::Pool;
    /// # let g = vkgraph::Graph::new();
    /// let means = g.constant(&[1.0_f32, 4.0, 3.0, 2.0], [4]).avg_pool(&Pool::new([2]));
    /// assert_eq!(means.evaluate::<f32>()?, [2.5, 2.5]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn avg_pool(self, pool: &Pool) -> Self {
        self.graph().composite("avg_pool", || {
            let (g, shape) = (self.graph(), self.checked_shape()?);
            let (outer, axes) = pool.axes(&shape)?;
            let planes =
                self.reshape([&[outer.iter().product(), 1], &shape[outer.len()..]].concat());
            let ones = g.constant(&[1.0_f32], []).broadcast_to([&[1, 1], &pool.size[..]].concat());
            let sums = planes.conv(ones, &Conv::new().stride(&pool.stride).padding(&pool.padding));
            let extents = sums.checked_shape()?[2..].to_vec();
            let sums = sums.reshape([outer, &extents].concat());
            if pool.counts_padding {
                return Ok(sums / ones.shape().elements() as f32);
            }
            let covered = |(axis, &windows): (&Axis, &usize)| {
                let starts = g.arange(windows) * axis.stride as i32 - axis.padding as i32;
                ((starts + axis.size as i32).minimum(axis.len as i32) - starts.maximum(0))
                    .cast(DType::F32)
            };
            let counts = axes.iter().zip(&extents).map(covered);
            Ok(sums / counts.reduce(|a, b| a.unsqueeze(-1) * b).ok_or("there is no axis")?)
        })
    }
}
