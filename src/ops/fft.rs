//! The fast Fourier transform, as a few elementwise stages.
//!
//! Each output is a sum in a fixed order, by one thread. So a row's result depends neither on its
//! position nor on the number of rows, which a matrix product or a reduction could not promise.

use std::f64::consts::{PI, TAU};

use super::parts::add_up;
use crate::dtype::Shape;
use crate::graph::{Checked, Tensor, require};

/// A stage reads `4 × radix - 3` views. Up to this radix, a usual device binds them all at once.
const MAX_FUSED_RADIX: usize = 8;
/// Beyond this prime factor, Bluestein's two longer transforms are cheaper than a direct stage.
const MAX_RADIX: usize = 31;
/// The twiddles are constants of the graph, several times as large as a row.
const MAX_LEN: usize = 1 << 22;

impl Tensor<'_> {
    /// The discrete Fourier transform of complex rows `(..., n, 2)`, unscaled.
    ///
    /// A complex tensor has a last axis of 2: the real part, then the imaginary one. Any `n` up to
    /// 2²² takes `O(n log n)` time. A row's result does not depend on the other rows, to the bit.
    #[track_caller]
    pub fn fft(self) -> Self {
        self.graph().composite("fft", || {
            let (outer, len) = self.complex_rows()?;
            let y = Transform::forward(len).of(self.reshape([outer.elements(), len, 2]))?;
            Ok(y.reshape([&outer[..], &[len, 2]].concat()))
        })
    }

    /// The inverse of [`fft`](Self::fft), which divides by `n`.
    #[track_caller]
    pub fn ifft(self) -> Self {
        self.graph().composite("ifft", || {
            let (outer, len) = self.complex_rows()?;
            let y = Transform::backward(len).of(self.reshape([outer.elements(), len, 2]))?;
            Ok((y / len as f32).reshape([&outer[..], &[len, 2]].concat()))
        })
    }

    /// The first `n / 2 + 1` bins of the [`fft`](Self::fft) of real rows: `(..., n)` gives
    /// `(..., n / 2 + 1, 2)`.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let spectrum = g.full([4], 1.0).rfft();
    /// assert_eq!(spectrum.evaluate::<f32>()?, [4.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn rfft(self) -> Self {
        self.graph().composite("rfft", || {
            let (shape, _) = self.shape_and_axis(-1)?;
            let (len, bins) = (shape.row_len(), shape.row_len() / 2 + 1);
            let y = Transform::forward(bins).of(self.reshape([shape.rows(), len, 1]))?;
            Ok(y.reshape([&shape.with_row_len(bins)[..], &[2]].concat()))
        })
    }

    /// The inverse of [`rfft`](Self::rfft): `(..., len / 2 + 1, 2)` gives real rows `(..., len)`.
    #[track_caller]
    pub fn irfft(self, len: usize) -> Self {
        self.graph().composite("irfft", || {
            let (outer, bins) = self.complex_rows()?;
            require!(len > 0 && bins == len / 2 + 1, "{bins} bins do not make a row of {len}");
            check_len(len)?;
            // A bin counts twice, for its mirror image too. A bin that is its own mirror is real.
            let own_mirror = |bin: usize| (2 * bin).is_multiple_of(len);
            let weights = (0..len).flat_map(|bin| if own_mirror(bin) { [1, 0] } else { [2, 2] });
            let weights: Vec<f32> = weights.map(|weight| weight as f32 / len as f32).collect();
            let spectrum = self.reshape([outer.elements(), bins, 2]).zero_extended(1, 0, len);
            let spectrum = spectrum * self.graph().constant(&weights, [len, 2]);
            let y = Transform { parts: 1, ..Transform::backward(len) }.of(spectrum)?;
            Ok(y.reshape([&outer[..], &[len]].concat()))
        })
    }

    /// The leading axes and the length of complex rows.
    pub(super) fn complex_rows(self) -> Checked<(Shape, usize)> {
        match self.checked_shape()?[..] {
            [ref outer @ .., len, 2] => Ok((outer.into(), len)),
            _ => Err(format!("complex rows have the shape (..., n, 2), not {}", self.shape())),
        }
    }
}

fn check_len(len: usize) -> Checked<()> {
    require!(len <= MAX_LEN, "a row of {len} is longer than the limit of {MAX_LEN}");
    Ok(())
}

/// An unscaled transform, and how much of its result is wanted.
#[derive(Clone, Copy)]
struct Transform {
    /// The sign of the exponent.
    sign: f64,
    bins: usize,
    /// 1 for the real parts alone.
    parts: usize,
}

impl Transform {
    fn forward(bins: usize) -> Self {
        Self { sign: -1.0, bins, parts: 2 }
    }

    fn backward(bins: usize) -> Self {
        Self { sign: 1.0, bins, parts: 2 }
    }

    /// Real rows `(B, n, 1)` or complex ones `(B, n, 2)` give `(B, bins, parts)`.
    fn of<'g>(self, x: Tensor<'g>) -> Checked<Tensor<'g>> {
        let [_, len, _] = x.dims("the rows")?;
        check_len(len)?;
        let x = x.floating();
        match radices(len) {
            Some(radices) => self.in_stages(x, &radices),
            None => self.by_convolution(x),
        }
    }

    /// Stockham's form, which needs no reordering. Between stages, `x (B, m, l, 2)` holds the
    /// transforms of the `m` interleaved subsequences of length `l`.
    fn in_stages<'g>(self, x: Tensor<'g>, radices: &[usize]) -> Checked<Tensor<'g>> {
        let mut x = x.unsqueeze(2);
        for (index, &radix) in radices.iter().enumerate() {
            let [_, _, done, _] = x.dims("the rows")?;
            let whole = Self { bins: radix * done, parts: 2, ..self };
            x = if index + 1 < radices.len() { whole } else { self }.stage(x, radix)?;
        }
        let [rows, _, bins, parts] = x.dims("the rows")?;
        Ok(x.reshape([rows, bins, parts]).slice(1, ..self.bins))
    }

    /// Merges `radix` transforms into one: bin `k` sums bin `k % l` of each, times a twiddle.
    fn stage<'g>(self, x: Tensor<'g>, radix: usize) -> Checked<Tensor<'g>> {
        let [rows, count, done, parts] = x.dims("the rows")?;
        let (merged, rounds) = (radix * done, self.bins.div_ceil(done));
        let x = x.reshape([rows, radix, count / radix, 1, done, parts]);
        let term = |j: usize| {
            let x = x.slice(1, j..=j);
            if j == 0 && parts == 2 && radix > 1 {
                return vec![x.slice(-1, ..self.parts)];
            }
            let angle = |bin: usize| self.sign * TAU * (j * bin % merged) as f64 / merged as f64;
            let twiddles = (0..rounds * done).map(|bin| unit(angle(bin)));
            products(x, twiddles, &[rounds, done], self.parts)
        };
        let y = add_up((0..radix).flat_map(term));
        Ok(y.reshape([rows, count / radix, rounds * done, self.parts]))
    }

    /// Bluestein's form for any length: since `jk = (j² + k² - (k - j)²) / 2`, the transform is
    /// a convolution with a chirp, and that can be taken at a length with small factors.
    fn by_convolution<'g>(self, x: Tensor<'g>) -> Checked<Tensor<'g>> {
        let [_, len, _] = x.dims("the rows")?;
        let padded = (len + self.bins - 1).next_power_of_two();
        let radices = radices(padded).unwrap_or_default();
        let half_turns = |j: usize| ((j as u64).pow(2) % (2 * len as u64)) as f64 / len as f64;
        let chirp = |j: usize| unit(self.sign * PI * half_turns(j));
        let filter = (0..padded).map(|at| {
            let [re, im] = chirp(if at < self.bins { at } else { padded - at });
            [re / padded as f64, -im / padded as f64]
        });
        let filter = host_fft(filter.collect());

        let x =
            add_up(products(x.zero_extended(1, 0, padded), (0..padded).map(chirp), &[padded], 2));
        let x = Self::forward(padded).in_stages(x, &radices)?;
        let x = add_up(products(x, filter.into_iter(), &[padded], 2));
        let x = Self::backward(self.bins).in_stages(x, &radices)?;
        Ok(add_up(products(x, (0..self.bins).map(chirp), &[self.bins], self.parts)))
    }
}

/// The factors of `len` for the stages, or `None` if it has a large prime factor. The smallest
/// comes last, where the twiddles are the most.
fn radices(mut len: usize) -> Option<Vec<usize>> {
    let mut radices = Vec::new();
    while len > 1 {
        let mut candidates = (2..=MAX_FUSED_RADIX).rev().chain(MAX_FUSED_RADIX + 1..=MAX_RADIX);
        let radix = candidates.find(|&radix| len.is_multiple_of(radix))?;
        radices.push(radix);
        len /= radix;
    }
    radices.sort_unstable_by(|a, b| b.cmp(a));
    Some(if radices.is_empty() { vec![1] } else { radices })
}

type Complex = [f64; 2];

fn unit(angle: f64) -> Complex {
    // Multiples of a right angle get exact zeros, so that a real spectrum is real.
    [angle.cos(), angle.sin()].map(|part| if part.abs() < 1e-15 { 0.0 } else { part })
}

/// The terms of the product of real or complex `x` with constant `factors` of the given shape.
fn products<'g>(
    x: Tensor<'g>,
    factors: impl Iterator<Item = Complex>,
    shape: &[usize],
    parts: usize,
) -> Vec<Tensor<'g>> {
    // The real part multiplies (re, im) and the imaginary one (-im, re): two views of one table.
    let table: Vec<f32> = factors.flat_map(|[re, im]| [-im, re, im].map(|x| x as f32)).collect();
    let table = x.graph().constant(&table, [shape, &[3]].concat());
    let term = |part: usize| x.slice(-1, part..=part) * table.slice(-1, 1 - part..1 - part + parts);
    (0..x.extent(-1)).map(term).collect()
}

/// The forward transform of a row whose length is a power of two, in `f64`.
fn host_fft(row: Vec<Complex>) -> Vec<Complex> {
    let len = row.len();
    if len == 1 {
        return row;
    }
    let [even, odd] = [0, 1].map(|at| host_fft(row[at..].iter().copied().step_by(2).collect()));
    let bin = |k: usize| {
        let ([a, b], [c, d]) = (even[k % (len / 2)], odd[k % (len / 2)]);
        let [cos, sin] = unit(-TAU * k as f64 / len as f64);
        [a + c * cos - d * sin, b + c * sin + d * cos]
    };
    (0..len).map(bin).collect()
}
