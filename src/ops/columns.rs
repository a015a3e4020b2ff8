//! Convolutions taken apart: windows as rows of a matrix, their overlapping sum, and short filters.

use super::conv::{Axis, Conv};
use super::parts::{position, require_nonempty};
use super::shape::Padding;
use crate::dtype::{DType, Shape};
use crate::graph::{Tensor, require};

impl Tensor<'_> {
    /// The windows that [`conv`](Self::conv) would meet with filters of `size`:
    /// `(N, C, spatial...)` gives `(N, outputs..., C * taps)`, in this tensor's type.
    ///
    /// `conv` itself needs no such buffer, and is faster than a product with it.
    #[track_caller]
    pub fn im2col(self, size: impl AsRef<[usize]>, conv: &Conv) -> Self {
        self.graph().composite("im2col", || {
            let (shape, size) = (self.checked_shape()?, size.as_ref());
            let (all_axes, rank) =
                (conv.axes(&shape, &[&[1, 1], size].concat().into())?, size.len());
            let axes = &all_axes[3 - rank..];
            require!(
                axes.iter().all(|axis| axis.extra == 0),
                "only a transposed convolution has an output padding"
            );
            let amounts: Vec<_> =
                axes.iter().map(|axis| [axis.sweep.padding, axis.after]).collect();
            let mut windows = self.decoded().pad(amounts, Padding::Constant(0.0));
            for (axis, Axis { sweep, taps, .. }) in (2..).zip(axes) {
                windows = windows.windows(axis, *taps, sweep.stride, sweep.dilation);
            }
            let order = [0].into_iter().chain(2..2 + rank).chain([1]).chain(2 + rank..2 + 2 * rank);
            let windows = windows.permute(order.collect::<Vec<_>>());
            let shape = windows.checked_shape()?;
            let (outputs, window) = shape.split_at(1 + rank);
            Ok(windows.reshape([outputs, &[window.iter().product()]].concat()))
        })
    }

    /// The adjoint of [`im2col`](Self::im2col) in one dimension: `(..., T, C * taps)` gives
    /// `(..., C, (T - 1) * stride + taps - 2 * padding)`, with overlapping windows summed.
    #[track_caller]
    pub fn col2im_1d(self, taps: usize, stride: usize, padding: usize) -> Self {
        self.graph().composite("col2im_1d", || {
            let (g, shape) = (self.graph(), self.checked_shape()?);
            let &[ref outer @ .., windows, width] = &shape[..] else {
                return Err(format!("{shape} does not fit (..., T, C * taps)"));
            };
            require!(width.is_multiple_of(taps), "rows of {shape} are not windows of {taps}");
            require_nonempty("the windows", &[windows, taps])?;
            require!(stride > 0, "the stride is 0");
            let uncropped = (windows - 1).saturating_mul(stride).saturating_add(taps);
            position(uncropped.max(stride).max(windows * width))?;
            let len = uncropped.saturating_sub(padding.saturating_mul(2));
            require!(len > 0, "the padding {padding} leaves nothing of {uncropped} outputs");

            // An output lies in the last window that starts before it, and in a few earlier ones.
            let places = (g.arange(len) + padding as i32).unsqueeze(-1);
            let window = places.floor_div(stride as i32) - g.arange(taps.div_ceil(stride));
            let tap = places - window * stride as i32;
            let exists = window.ge(0) * window.lt(windows as i32) * tap.lt(taps as i32);
            let source = exists.select(window * width as i32 + tap, i32::MIN);
            let channels = g.arange(width).slice_by(0, .., taps).reshape([width / taps, 1, 1]);
            let columns = self.decoded().reshape([outer.iter().product(), windows * width]);
            let sums = columns.take(1, channels + source).sum(-1);
            Ok(sums.reshape([outer, &[width / taps, len]].concat()))
        })
    }

    /// Mamba's depthwise filter: `(..., C, K - 1 + T)`, history first, and `weight (C, K)` give
    /// `(..., T, C)`.
    #[track_caller]
    pub fn ssm_conv(self, weight: Self) -> Self {
        self.graph().composite("ssm_conv", || {
            let (shape, [channels, taps]) = (self.checked_shape()?, weight.dims("the weight")?);
            require!(
                matches!(shape[..], [.., has, _] if has == channels),
                "{shape} and the weight {} do not fit (..., C, K - 1 + T) and (C, K)",
                Shape::from([channels, taps])
            );
            let windows = self.windows(-1, taps, 1, 1).transpose(-3, -2);
            Ok((windows.to(DType::F32) * weight).sum_away(-1))
        })
    }
}
