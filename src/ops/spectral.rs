//! The short-time Fourier transform, and complex arithmetic.

use super::shape::Padding;
use crate::dtype::DType;
use crate::graph::{Checked, Tensor, require};

/// How [`Tensor::stft`] and [`Tensor::istft`] cut a signal into frames. The defaults are PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Stft {
    n_fft: usize,
    hop: usize,
    center: bool,
    normalized: bool,
}

impl Stft {
    /// Frames of `n_fft` samples that start `hop` apart: centred, and not normalized.
    pub fn new(n_fft: usize, hop: usize) -> Self {
        Self { n_fft, hop, center: true, normalized: false }
    }

    /// Whether `n_fft / 2` samples are reflected at both ends, so that frame `t` is centred on
    /// sample `t * hop`. Turn it off for the chunks of a stream.
    pub fn center(self, center: bool) -> Self {
        Self { center, ..self }
    }

    /// Whether the bins are divided by `sqrt(n_fft)`.
    pub fn normalized(self, normalized: bool) -> Self {
        Self { normalized, ..self }
    }

    fn margin(self) -> usize {
        if self.center { self.n_fft / 2 } else { 0 }
    }

    fn gain(self) -> f32 {
        if self.normalized { (self.n_fft as f32).sqrt() } else { 1.0 }
    }

    /// The window in the middle of a frame.
    fn framed<'g>(self, window: Tensor<'g>) -> Checked<Tensor<'g>> {
        let [len] = window.dims("the window")?;
        require!(self.hop > 0, "the hop is 0");
        require!(len <= self.n_fft, "a window of {len} does not fit frames of {}", self.n_fft);
        Ok(window.to(DType::F32).zero_extended(0, (self.n_fft - len) / 2, self.n_fft))
    }
}

impl Tensor<'_> {
    /// The [`rfft`](Self::rfft) of each frame times `window`: `(..., samples)` gives
    /// `(..., frames, n_fft / 2 + 1, 2)`. Unlike in PyTorch, the frames come before the bins.
    ///
    /// A frame's result depends on its samples alone, to the bit. So the chunks of a stream give
    /// what the whole signal gives.
    #[track_caller]
    pub fn stft(self, window: Self, stft: &Stft) -> Self {
        self.graph().composite("stft", || {
            let (len, margin) = (self.shape_and_axis(-1)?.0.row_len(), stft.margin());
            let window = stft.framed(window)?;
            require!(
                margin < len && stft.n_fft <= len + 2 * margin,
                "{len} samples are too few for frames of {}",
                stft.n_fft
            );
            let signal = self.pad([[margin; 2]], Padding::Reflect);
            let window = if stft.normalized { window / stft.gain() } else { window };
            Ok((signal.windows(-1, stft.n_fft, stft.hop, 1) * window).rfft())
        })
    }

    /// The inverse of [`stft`](Self::stft): `(..., frames, n_fft / 2 + 1, 2)` gives `(..., len)`.
    ///
    /// The frames are multiplied by the window and added up, and the sum is divided by that of the
    /// squared windows. A sample that no window covers is 0.
    #[track_caller]
    pub fn istft(self, window: Self, stft: &Stft, len: usize) -> Self {
        self.graph().composite("istft", || {
            let (outer, _) = self.complex_rows()?;
            require!(!outer.is_empty(), "{} has no axis of frames", self.shape());
            require!((1..1 << 31).contains(&len), "the length is {len}");
            let window = stft.framed(window)?;
            require!(stft.hop <= stft.n_fft, "a hop of {} leaves gaps between frames", stft.hop);
            let frames = [outer.rows(), outer.row_len(), stft.n_fft];
            let signal = (self.irfft(stft.n_fft) * window).reshape(frames);
            let envelope = (window * window).broadcast_to([1, frames[1], frames[2]]);
            let (signal, envelope) =
                (signal.overlap_add(stft.hop)?, envelope.overlap_add(stft.hop)?);
            let covered = envelope.gt(1e-11);
            let y = signal * covered.select(stft.gain() / covered.select(envelope, 1), 0);
            let y = y.zero_extended(1, 0, stft.margin() + len).slice(1, stft.margin()..);
            Ok(y.reshape(outer.with_row_len(len)))
        })
    }

    /// Adds up frames `(B, T, n)` that start `hop` apart, giving `(B, samples)` in whole hops.
    fn overlap_add(self, hop: usize) -> Checked<Self> {
        let [rows, frames, len] = self.dims("the frames")?;
        let overlap = len.div_ceil(hop);
        let (hops, padded) = (frames + overlap - 1, frames + 2 * (overlap - 1));
        let x = self.zero_extended(2, 0, overlap * hop).zero_extended(1, overlap - 1, padded);
        x.checked_shape()?;
        // Hop `t` of the signal sums piece `j` of frame `t - j`: a frame on, and a piece back.
        let frame = overlap * hop;
        let strides = [padded * frame, frame, 1, frame - hop];
        let pieces = x.as_strided([rows, hops, hop, overlap], strides, frame - hop);
        Ok(pieces.sum(-1).reshape([rows, hops * hop]))
    }

    /// The product of complex tensors `(..., 2)`, broadcast.
    #[track_caller]
    pub fn complex_mul(self, other: Self) -> Self {
        self.graph().composite("complex_mul", || {
            let (left, right) = (self.checked_shape()?, other.checked_shape()?);
            let shape = left.broadcast(&right);
            let shape = shape.ok_or_else(|| format!("{left} and {right} do not broadcast"))?;
            // At the shape of the result, all of it fuses.
            let [a, b] = self.complex_parts()?.map(|part| part.broadcast_to(&shape).to(DType::F32));
            let [c, d] =
                other.complex_parts()?.map(|part| part.broadcast_to(&shape).to(DType::F32));
            Ok(self.graph().arange(2).select(a * d + b * c, a * c - b * d))
        })
    }

    /// The magnitudes of a complex tensor: `(..., 2)` gives `(...)`. The gradient at 0 is 0.
    #[track_caller]
    pub fn complex_abs(self) -> Self {
        self.graph().composite("complex_abs", || {
            let shape = self.checked_shape()?;
            let [re, im] = self.complex_parts()?.map(|part| part.to(DType::F32));
            let power = re * re + im * im;
            Ok(power.select(power.select(power, 1).sqrt(), 0).reshape(&shape[..shape.len() - 1]))
        })
    }

    fn complex_parts(self) -> Checked<[Self; 2]> {
        let shape = self.checked_shape()?;
        require!(shape.last() == Some(&2), "a complex tensor has the shape (..., 2), not {shape}");
        Ok([0, 1].map(|part| self.slice(-1, part..=part)))
    }
}
