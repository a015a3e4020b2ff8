//! Choosing tokens on the device, and measuring how sure a choice is.

use super::parts::{position, require_finite, require_nonnegative, require_shape};
use crate::dtype::DType;
use crate::graph::{Tensor, require};

/// How [`Tensor::masked_diffusion_scores`] predicts and ranks. By default nothing is random.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Unmasking {
    mask_id: usize,
    guidance: f32,
    layer_penalty: f32,
    class_temperature: f32,
    top_fraction: f64,
    position_temperature: f32,
}

impl Unmasking {
    /// `mask_id` is the token of the cells that are still open. It is never predicted.
    pub fn new(mask_id: usize) -> Self {
        Self {
            mask_id,
            guidance: 0.0,
            layer_penalty: 0.0,
            class_temperature: 0.0,
            top_fraction: 1.0,
            position_temperature: 0.0,
        }
    }

    /// Classifier-free guidance: logits `a`, and unconditional ones `b`, become `a + g * (a - b)`.
    pub fn guidance(self, guidance: f32) -> Self {
        Self { guidance, ..self }
    }

    /// Lowers the scores of codebook `c` by `c` times this.
    pub fn layer_penalty(self, layer_penalty: f32) -> Self {
        Self { layer_penalty, ..self }
    }

    /// Draws each prediction at this temperature from the best `ceil(top_fraction * V)` tokens.
    pub fn class_sampling(self, temperature: f32, top_fraction: f64) -> Self {
        Self { class_temperature: temperature, top_fraction, ..self }
    }

    /// Divides the scores by this temperature, and adds Gumbel noise.
    pub fn position_temperature(self, position_temperature: f32) -> Self {
        Self { position_temperature, ..self }
    }
}

fn gumbel(uniform: Tensor<'_>) -> Tensor<'_> {
    -((uniform + 1e-10).minus_log() + 1e-10).log()
}

impl Tensor<'_> {
    /// Draws an `I32` token from each row of logits: `(..., V)` gives `(..., 1)`.
    ///
    /// Of `softmax(logits / temperature)` it keeps the `top_k` largest (0 keeps all), and of those
    /// the fewest whose probabilities reach `top_p`. Row `i` then uses number `i` of the seed's
    /// [`rand_uniform`](Self::rand_uniform). Temperature 0 is [`argmax`](Self::argmax).
    #[track_caller]
    pub fn sample_logits(self, seed: Self, temperature: f32, top_k: usize, top_p: f32) -> Self {
        self.graph().composite("sample_logits", || {
            let (shape, _) = self.shape_and_axis(-1)?;
            require_nonnegative("the temperature", temperature)?;
            require!((0.0..=1.0).contains(&top_p), "top_p is {top_p}");
            let uniform = seed.rand_uniform(shape.with_row_len(1));
            if temperature == 0.0 {
                return Ok(self.argmax());
            }
            // With the largest at 0, no temperature is so low that it overflows.
            let scaled = (self.to(DType::F32) - self.max(-1)) / temperature.max(f32::MIN_POSITIVE);
            let candidates = if top_k == 0 { shape.row_len() } else { top_k.min(shape.row_len()) };
            let (chances, tokens) = scaled.softmax().top_k(candidates);
            let reached = chances.cumsum(-1);
            let count = |flags: Self| flags.cast(DType::I32).sum(-1);
            let mut last = count(chances.gt(0)) - 1;
            if top_p < 1.0 {
                last = last.minimum(count(reached.lt(top_p)));
            }
            let target = uniform * reached.take_along_rows(last);
            Ok(tokens.take_along_rows(count(reached.le(target)).minimum(last).maximum(0)))
        })
    }

    /// One step of a masked diffusion model: logits `(T, C, V)` and `I32` `tokens (C, T)` give each
    /// cell's `I32` prediction, its score and its confidence, all `(C, T)`.
    ///
    /// With guidance, `T` unconditional rows follow the others. The confidence is the largest
    /// log-probability. The score ranks the cells to unmask, and is `-inf` where a cell is not
    /// open. Noise takes up to `C * T * V` counters of the seed.
    #[track_caller]
    pub fn masked_diffusion_scores(
        self,
        tokens: Self,
        seed: Self,
        options: &Unmasking,
    ) -> (Self, Self, Self) {
        self.graph().composite("masked_diffusion_scores", || {
            let Unmasking { mask_id, guidance, layer_penalty, top_fraction, .. } = *options;
            let (g, [_, _, classes]) = (self.graph(), self.dims("the logits")?);
            tokens.integer_shape("tokens")?;
            let [layers, len] = tokens.dims("the tokens")?;
            let rows = if guidance == 0.0 { len } else { 2 * len };
            require_shape(self, "the logits", &[rows, layers, classes])?;
            require!(mask_id < classes && classes > 1, "the mask is token {mask_id} of {classes}");
            require!((0.0..=1.0).contains(&top_fraction), "the top fraction is {top_fraction}");
            require_finite("the guidance", guidance)?;
            require_finite("the layer penalty", layer_penalty)?;
            require_nonnegative("the temperature", options.class_temperature)?;
            require_nonnegative("the temperature", options.position_temperature)?;

            // Normalizing the two sets of logits first would only shift each row of their mix.
            let mut logits = self.transpose(0, 1).slice(1, ..len).to(DType::F32);
            if guidance != 0.0 {
                logits = logits + (logits - self.transpose(0, 1).slice(1, len..)) * guidance;
            }
            let logits = logits - logits.max(-1);
            let is_mask = g.arange(classes).broadcast_to(logits.shape()).equals(position(mask_id)?);
            let is_drawn = options.class_temperature > 0.0;
            let kept = if is_drawn { (top_fraction * classes as f64).ceil() as usize } else { 1 };
            let (best, ids) = is_mask.select(f32::NEG_INFINITY, logits).top_k(kept.max(1));
            let confidence = best.slice(-1, ..1) - logits.exp().sum(-1).log();
            let confidence = confidence.reshape([layers, len]);

            let mut prediction = ids;
            if is_drawn {
                let noise = gumbel(seed.philox(logits.shape(), 0).take_along_rows(ids));
                prediction =
                    ids.take_along_rows((best / options.class_temperature + noise).argmax());
            }
            let layer = g.arange(layers).unsqueeze(-1).broadcast_to([layers, len]);
            let mut score = confidence - layer * layer_penalty;
            if options.position_temperature > 0.0 {
                score =
                    score / options.position_temperature + gumbel(seed.philox(score.shape(), 1));
            }
            let score = tokens.equals(mask_id as i32).select(score, f32::NEG_INFINITY);
            Ok((prediction.reshape([layers, len]), score, confidence))
        })
    }

    /// Describes the softmax of each segment of logits `(n)`, which ascending `I32`
    /// `offsets (S + 1)` bound. Gives `(S, 4)`, with zeros for an empty segment.
    ///
    /// With `k = max(2, length)`, a row holds the largest probability, its lead over the second,
    /// the entropy over `ln(k)`, and `k / 255`.
    #[track_caller]
    pub fn segment_softmax_stats(self, offsets: Self) -> Self {
        self.graph().composite("segment_softmax_stats", || {
            let (g, [len]) = (self.graph(), self.dims("the logits")?);
            offsets.integer_shape("offsets")?;
            let segments = offsets.dims::<1>("the offsets")?[0].saturating_sub(1);
            require!(segments > 0, "fewer than two offsets bound no segment");
            let offsets = offsets.clamp(0, position(len)?);
            let starts = offsets.slice(0, ..segments);
            let lengths = offsets.slice(0, 1..) - starts;
            let begun = g.full([segments + 1], 1.0).index_add(offsets, len).cast(DType::I32);
            let segment = begun.cumsum(0) - 1;

            // Two stable sorts leave each segment in its place, with its largest value first.
            let by_value = self.argsort_descending();
            let order = by_value.get_rows(segment.get_rows(by_value).argsort());
            let [largest, second] =
                [starts, starts + 1].map(|at| self.get_rows(order.get_rows(at)));
            let shares = (self - largest.get_rows(segment)).exp();
            let totals = shares.index_add(segment, segments);
            let chances = shares / totals.get_rows(segment);
            let entropy =
                (chances * chances.maximum(1e-9).minus_log()).index_add(segment, segments);

            let lead = lengths.gt(1).select(-(second - largest).expm1(), 1.0);
            let count = lengths.maximum(2);
            let columns = [1.0 / totals, lead / totals, entropy / count.log(), count / 255];
            Ok(g.concat(&columns.map(|column| lengths.gt(0).select(column, 0).unsqueeze(-1)), 1))
        })
    }
}
