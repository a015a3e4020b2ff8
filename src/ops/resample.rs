//! Resizing. Each axis has a table of the inputs that an output reads, and of their weights.

use super::parts::{first_listed_axis, position, require_nonempty};
use crate::dtype::DType;
use crate::graph::{Checked, Tensor, require};

/// Tables are part of the graph, which bounds them.
const MAX_TABLE_LEN: usize = 1 << 26;

/// How [`Tensor::interpolate`] takes an axis from `n` to `m` samples.
///
/// Output `o` lies at `u = (o + 0.5) * n / m - 0.5`, or with `align_corners` at
/// `u = o * (n - 1) / (m - 1)`. A tap outside the input reads its edge.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Interpolation {
    /// Reads `floor(o * n / m)`, as PyTorch's and ggml's `nearest` do.
    Nearest,
    /// Reads `u` rounded to the nearest integer, and halves to the even one.
    NearestRounded,
    /// Linear, bilinear or trilinear, by the number of axes.
    Linear {
        /// Whether the first and last samples stay where they are.
        align_corners: bool,
    },
    /// Linear, with a triangle that widens to `n / m` samples each side when shrinking. Taps
    /// outside the input are left out.
    LinearAntialiased,
    /// Keys' cubic convolution.
    Cubic {
        /// The kernel's slope at 1: -0.75 in PyTorch and ggml, and -0.5 in Pillow.
        a: f32,
        /// Whether the first and last samples stay where they are.
        align_corners: bool,
    },
}

impl Interpolation {
    /// Where `output` lies among the inputs.
    fn center(self, output: usize, from: usize, to: usize) -> f64 {
        let (output, from, to) = (output as f64, from as f64, to as f64);
        match self {
            Self::Nearest => (output * from / to).floor(),
            Self::Linear { align_corners: true } | Self::Cubic { align_corners: true, .. } => {
                output * (from - 1.0) / (to - 1.0).max(1.0)
            }
            _ => (output + 0.5) * from / to - 0.5,
        }
    }

    /// The weight of a tap at a distance, in samples of the wider of the two grids if antialiased.
    fn weight(self, distance: f64) -> f64 {
        let Self::Cubic { a, .. } = self else { return (1.0 - distance).max(0.0) };
        let (a, d) = (f64::from(a), distance);
        if d <= 1.0 {
            ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0
        } else {
            a * (d - 1.0) * (d - 2.0) * (d - 2.0)
        }
    }

    /// The positions and the weights of each output's taps, both `(to, taps)`.
    fn taps(self, from: usize, to: usize) -> Checked<(Vec<i32>, Vec<f32>)> {
        let is_antialiased = self == Self::LinearAntialiased;
        let stretch = if is_antialiased { (from as f64 / to as f64).max(1.0) } else { 1.0 };
        let reach = if matches!(self, Self::Cubic { .. }) { 2.0 } else { stretch };
        let count = (2.0 * reach).ceil() as usize;
        require!(
            count.saturating_mul(to) <= MAX_TABLE_LEN,
            "an axis of {from} or {to} is too long"
        );
        let (mut positions, mut weights) = (Vec::new(), Vec::new());
        for output in 0..to {
            let center = self.center(output, from, to);
            let places = (1..=count).map(|tap| (center - reach).floor() + tap as f64);
            let weight = |place: f64| match is_antialiased && !(0.0..from as f64).contains(&place) {
                true => 0.0,
                false => self.weight((place - center).abs() / stretch),
            };
            let total: f64 = places.clone().map(weight).sum();
            weights.extend(places.clone().map(|place| (weight(place) / total) as f32));
            // A tap that has no weight reads nothing, or an infinite sample would make it NaN.
            let position = |place: f64| (place as i32).clamp(0, from as i32 - 1);
            positions.extend(places.map(|at| if weight(at) == 0.0 { -1 } else { position(at) }));
        }
        Ok((positions, weights))
    }
}

impl Tensor<'_> {
    /// Resizes the last axes to `size`, up or down. The nearest modes keep the type.
    ///
    /// ```
    /// use vkgraph::Interpolation;
    /// # let g = vkgraph::Graph::new();
    /// let doubled = g.arange(2).interpolate([4], Interpolation::Nearest);
    /// assert_eq!(doubled.evaluate::<i32>()?, [0, 0, 1, 1]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn interpolate(self, size: impl AsRef<[usize]>, mode: Interpolation) -> Self {
        self.graph().composite("interpolate", || {
            let (g, mut shape, size) = (self.graph(), self.checked_shape()?, size.as_ref());
            let first = first_listed_axis(&shape, size.len())?;
            require_nonempty("the resized axes", &shape[first..])?;
            for (&from, &to) in shape[first..].iter().zip(size) {
                position(from)?;
                require!(
                    (1..=MAX_TABLE_LEN).contains(&to),
                    "an extent of {size:?} is 0 or above 2^26"
                );
            }
            if let Interpolation::Cubic { a, .. } = mode {
                require!(a.abs() <= 16.0, "the cubic's a is {a}");
            }
            if matches!(mode, Interpolation::Nearest | Interpolation::NearestRounded) {
                let sources = |(&from, &to): (&usize, &usize)| {
                    let nearest = |output| mode.center(output, from, to).round_ties_even() as i32;
                    let places = (0..to).map(|output| nearest(output).clamp(0, from as i32 - 1));
                    (from != to).then(|| g.constant(&places.collect::<Vec<_>>(), [to]))
                };
                return self
                    .remap(&shape[first..].iter().zip(size).map(sources).collect::<Vec<_>>());
            }

            let mut resized = self.floating();
            for (i, &to) in size.iter().enumerate().rev() {
                resized.checked_shape()?;
                let (axis, elements) = (first + i, |axes: &[usize]| axes.iter().product());
                let from = std::mem::replace(&mut shape.0[axis], to);
                if from != to {
                    let (positions, weights) = mode.taps(from, to)?;
                    let taps = positions.len() / to;
                    let lines = resized.reshape([
                        elements(&shape[..axis]),
                        from,
                        elements(&shape[axis + 1..]),
                    ]);
                    let samples = lines.take(1, g.constant(&positions, [to, taps]));
                    resized = (samples * g.constant(&weights, [to, taps, 1])).sum(2);
                }
            }
            Ok(resized.reshape(shape).to(DType::F32))
        })
    }
}
