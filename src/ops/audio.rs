//! The quantizers of neural codecs, and a convolution for streams.

use super::conv::Conv;
use super::parts::{position, require_nonempty, require_shape};
use crate::dtype::DType;
use crate::graph::{Tensor, require};

impl Tensor<'_> {
    /// Replaces each row `(..., D)` by the nearest row of `codebook (K, D)`. Gives those and their
    /// `I32` positions `(..., 1)`, the lowest on a tie.
    ///
    /// The gradient passes straight through to this tensor. For the codebook's, look the positions
    /// up with [`get_rows`](Self::get_rows).
    #[track_caller]
    pub fn vq_encode(self, codebook: Self) -> (Self, Self) {
        self.graph().composite("vq_encode", || {
            let (shape, [_, len]) = (self.checked_shape()?, codebook.dims("the codebook")?);
            require!(shape.last() == Some(&len), "{shape} does not fit codewords of {len}");
            // Centring keeps a large shared offset from rounding the distances away.
            let codebook = codebook.to(DType::F32);
            let centre = codebook.mean(0).reshape([len]);
            let words = codebook - centre;
            let closeness = (self - centre).linear(words) - (words * words).sum_away(1) * 0.5;
            let ids = closeness.argmax();
            Ok((self.straight_through(codebook.get_rows(ids).reshape(shape)), ids))
        })
    }

    /// Finite scalar quantization: rounds element `d` of each row to one of `levels[d]` values from
    /// -1 to 1, and halves upwards. Gives those and each row's `I32` code `(..., 1)`, whose lowest
    /// digit is the first element's level.
    ///
    /// The gradient passes straight through.
    #[track_caller]
    pub fn fsq_quantize(self, levels: &[usize]) -> (Self, Self) {
        self.graph().composite("fsq_quantize", || {
            let (g, shape) = (self.graph(), self.checked_shape()?);
            require!(
                shape.last() == Some(&levels.len()),
                "{shape} and the levels {levels:?} differ"
            );
            let (mut digit_values, mut codes) = (Vec::new(), 1_usize);
            for &count in levels {
                require!((2..=1 << 24).contains(&count), "{count} levels are not 2 to 2^24");
                digit_values.push(codes as i32);
                codes = codes.saturating_mul(count);
                position(codes - 1).map_err(|_| format!("the codes of {levels:?} exceed I32"))?;
            }
            let halves: Vec<f32> = levels.iter().map(|&count| (count - 1) as f32 / 2.0).collect();
            let halves = g.constant(&halves, [levels.len()]);
            let digits = ((self.to(DType::F32).clamp(-1, 1) + 1.0) * halves).round();
            let code =
                (digits.cast(DType::I32) * g.constant(&digit_values, [levels.len()])).sum(-1);
            Ok((self.straight_through((digits - halves) / halves), code))
        })
    }

    /// The next chunk `(N, C, T)` of a causal convolution of each channel with its row of
    /// `weight (C, K)`. A bias is a following `+`.
    ///
    /// `history (N, C, (K - 1) * dilation)` is state, which this op keeps at the latest samples.
    #[track_caller]
    pub fn causal_conv_update(self, weight: Self, history: Self, dilation: usize) -> Self {
        self.graph().composite("causal_conv_update", || {
            let ([samples, channels, len], [_, taps]) =
                (self.dims("the chunk")?, weight.dims("the weight")?);
            require_shape(weight, "the weight", &[channels, taps])?;
            require_nonempty("the weight", &[channels, taps])?;
            let kept = (taps - 1).saturating_mul(dilation);
            require_shape(history, "the history", &[samples, channels, kept])?;
            if len == 0 {
                return Ok(self.to(DType::F32));
            }
            let signal = self.graph().concat(&[history, self].map(|x| x.to(DType::F32)), 2);
            history.assign(signal.slice(2, len..).detach());
            Ok(signal.conv(weight.unsqueeze(1), &Conv::new().dilation([dilation]).groups(channels)))
        })
    }

    /// `values`, with the gradient that this tensor would have in their place.
    fn straight_through(self, values: Self) -> Self {
        // An infinite input would make the difference NaN.
        let finite = self.to(DType::F32).clamp(f32::MIN, f32::MAX);
        values.detach() + (finite - finite.detach())
    }
}
