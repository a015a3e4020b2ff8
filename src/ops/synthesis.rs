//! The layers by which StyleGAN and RAFT make images.

use std::ops::Range;

use super::conv::Conv;
use super::parts::{add_up, require_nonnegative, require_shape};
use super::shape::Padding;
use crate::dtype::{DType, Shape};
use crate::graph::{Checked, Tensor, require};

/// The options of [`Tensor::upfirdn`]. Each pair is for the height, then the width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct UpFirDn {
    up: [usize; 2],
    down: [usize; 2],
    padding: [[isize; 2]; 2],
    correlate: bool,
}

impl Default for UpFirDn {
    fn default() -> Self {
        Self { up: [1; 2], down: [1; 2], padding: [[0; 2]; 2], correlate: false }
    }
}

impl UpFirDn {
    /// A convolution without resampling or padding.
    pub fn new() -> Self {
        Self::default()
    }

    /// First follows each sample with `up - 1` zeros.
    pub fn up(self, up: [usize; 2]) -> Self {
        Self { up, ..self }
    }

    /// Then adds `[before, after]` zeros. A negative amount crops.
    pub fn padding(self, padding: [[isize; 2]; 2]) -> Self {
        Self { padding, ..self }
    }

    /// Whether the filter is correlated instead, as StyleGAN's `flip_filter` asks.
    pub fn correlate(self, correlate: bool) -> Self {
        Self { correlate, ..self }
    }

    /// At last keeps every `down`th sample.
    pub fn down(self, down: [usize; 2]) -> Self {
        Self { down, ..self }
    }

    /// The part of the full convolution that is wanted along an axis, before samples are dropped.
    fn span(&self, axis: usize, len: usize, taps: usize) -> Checked<Range<i64>> {
        let (up, down, [before, after]) = (self.up[axis], self.down[axis], self.padding[axis]);
        require!(up > 0 && down > 0, "a factor is 0");
        let sizes =
            [len.saturating_mul(up), down, taps, before.unsigned_abs(), after.unsigned_abs()];
        require!(sizes.iter().all(|&size| size < 1 << 28), "a factor or padding is too large");
        let span = taps as i64 - 1 - before as i64..(len * up) as i64 + after as i64;
        require!(!span.is_empty(), "{taps} taps reach past the padded axis of {len}");
        Ok(span)
    }
}

impl Tensor<'_> {
    /// Upsamples, filters and downsamples each plane of `(N, C, H, W)` with one `filter (FH, FW)`,
    /// as StyleGAN's `upfirdn2d` does. A gain is a following `*`.
    ///
    /// No product with an inserted zero is computed. The filter gets no gradient.
    #[track_caller]
    pub fn upfirdn(self, filter: Self, options: &UpFirDn) -> Self {
        self.graph().composite("upfirdn", || {
            let [samples, channels, height, width] = self.dims("the images")?;
            let [rows, columns] = filter.dims("the filter")?;
            let spans = [options.span(0, height, rows)?, options.span(1, width, columns)?];
            let planes = self.reshape([samples * channels, 1, height, width]);
            let filter = |correlates: bool| {
                let taps = filter.detach().reshape([1, 1, rows, columns]);
                if correlates == options.correlate { taps } else { taps.flip([2, 3]) }
            };
            let crops = options.padding.as_flattened().iter().any(|&amount| amount < 0);
            let y = if options.up == [1, 1] && !crops {
                let [before, after] = [0, 1].map(|end| options.padding.map(|it| it[end] as usize));
                let conv = Conv::new().stride(options.down).padding(before).padding_after(after);
                planes.conv(filter(true), &conv)
            } else {
                let full = planes.conv_transpose(filter(false), &Conv::new().stride(options.up));
                (2..).zip(spans).zip(options.down).fold(full, |y, ((axis, span), down)| {
                    let (before, end) = ((-span.start).max(0), span.end.max(span.end - span.start));
                    let y = y.zero_extended(axis, before as usize, end as usize);
                    y.slice_by(
                        axis,
                        (span.start + before) as usize..(span.end + before) as usize,
                        down,
                    )
                })
            };
            Ok(y.reshape([samples, channels, y.extent(2), y.extent(3)]))
        })
    }

    /// StyleGAN's [`conv`](Self::conv), in which sample `n` has the filters' input channels scaled
    /// by `style[n]`, `(N, C)`. With `demodulation` as eps, each filter is then divided by
    /// `sqrt(sum(w²) + eps)`.
    ///
    /// The input and the output are scaled instead, so the samples share their filters.
    #[track_caller]
    pub fn modulated_conv(
        self,
        filters: Self,
        style: Self,
        demodulation: Option<f32>,
        conv: &Conv,
    ) -> Self {
        self.graph().composite("modulated_conv", || {
            let (shape, weights) = (self.conv(filters, conv).checked_shape()?, filters.shape());
            let (samples, channels) = (shape[0], self.extent(1));
            require!(weights[1] == channels, "the channels cannot be in groups");
            require_shape(style, "the style", &[samples, channels])?;
            let per_plane = |x: Self| {
                let ones = shape[2..].iter().map(|_| 1);
                x.reshape([samples, x.extent(1)].into_iter().chain(ones).collect::<Shape>())
            };
            let style = style.to(DType::F32);
            let y = (self * per_plane(style)).conv(filters, conv);
            let Some(eps) = demodulation else { return Ok(y) };
            require_nonnegative("eps", eps)?;
            let taps = weights[2..].iter().product();
            let filters = filters.to(DType::F32).reshape([weights[0], channels, taps]);
            let power = (style * style).linear((filters * filters).sum_away(2));
            Ok(y * per_plane((power + eps).rsqrt()))
        })
    }

    /// RAFT's upsampling: `(N, C, H, W)` and `logits (N, 9, k, k, H, W)` give
    /// `(N, C, H * k, W * k)`.
    ///
    /// Each new pixel mixes the 3 by 3 old ones around it by the softmax of its logits. Past the
    /// border, the edge repeats.
    #[track_caller]
    pub fn convex_upsample(self, logits: Self) -> Self {
        self.graph().composite("convex_upsample", || {
            let [samples, channels, height, width] = self.dims("the images")?;
            let [_, _, factor, ..] = logits.dims::<6>("the logits")?;
            require_shape(logits, "the logits", &[samples, 9, factor, factor, height, width])?;
            let shares = logits.permute([0, 4, 2, 5, 3, 1]).softmax().unsqueeze(1);
            let padded = self.pad([[1, 1]; 2], Padding::Replicate);
            let term = |tap: usize| {
                let near =
                    padded.slice(2, tap / 3..tap / 3 + height).slice(3, tap % 3..tap % 3 + width);
                near.reshape([samples, channels, height, 1, width, 1, 1])
                    * shares.slice(-1, tap..=tap)
            };
            Ok(add_up((0..9).map(term)).reshape([
                samples,
                channels,
                height * factor,
                width * factor,
            ]))
        })
    }
}
