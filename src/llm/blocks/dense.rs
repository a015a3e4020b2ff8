//! Linear layers, norms and feed-forward networks.

use super::scope::Scope;
use crate::llm::quirks::scales_bias;
use crate::{Result, Tensor};

/// Joins a feed-forward network's `gate` and `up` projections.
pub(in crate::llm) trait Gating<'g>:
    Fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g> + Copy
{
}

impl<'g, F: Fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g> + Copy> Gating<'g> for F {}

pub(in crate::llm) fn swiglu<'g>(gate: Tensor<'g>, up: Tensor<'g>) -> Tensor<'g> {
    gate.silu() * up
}

pub(in crate::llm) fn geglu<'g>(gate: Tensor<'g>, up: Tensor<'g>) -> Tensor<'g> {
    gate.gelu() * up
}

impl<'g> Scope<'g> {
    /// `NAME.weight`, with `NAME.scale` and `NAME.bias` if the file has them.
    pub fn linear(self, name: &str, x: Tensor<'g>, outputs: usize) -> Result<Tensor<'g>> {
        let [y] = self.stacked_linear(name, x, [outputs])?;
        Ok(y)
    }

    /// Several projections that the file keeps in one matrix. Slicing the matrix, not the
    /// product, gives the same graph as separate matrices would, and so the same fusions.
    pub(super) fn stacked_linear<const N: usize>(
        self,
        name: &str,
        x: Tensor<'g>,
        outputs: [usize; N],
    ) -> Result<[Tensor<'g>; N]> {
        let total: usize = outputs.iter().sum();
        let weight = self.weight(&format!("{name}.weight"), [total, x.extent(-1)])?;
        let bias = self.optional_weight(&format!("{name}.bias"), [total])?;
        let full_name = self.full_name(&format!("{name}.weight"));
        let scale = self.weight_scales(name, 1)?;
        let bias = match bias.zip(scale) {
            Some((bias, scale)) if scales_bias(name, weight.dtype()) => Some(bias * scale),
            _ => bias,
        };
        let input = self.builder.hadamard.input(&full_name, x)?;
        let update = self.builder.lora.factors(&full_name, x, total)?;
        self.builder.findings.borrow_mut().adapted.extend(update.map(|_| full_name));
        let mut end = 0;
        Ok(outputs.map(|len| {
            end += len;
            let y = input.linear(weight.slice(0, end - len..end));
            let y = scale.map_or(y, |scale| y * scale);
            let y = update.map_or(y, |[low, b]| y + low.linear(b.slice(0, end - len..end)));
            bias.map_or(y, |bias| y + bias.slice(0, end - len..end))
        }))
    }

    /// The factor on each of `count` matrices, which NVFP4 needs beside those of its blocks.
    pub(super) fn weight_scales(self, name: &str, count: usize) -> Result<Option<Tensor<'g>>> {
        // This one is for rounding the input to four bits, which is not done here.
        let input_scale = self.full_name(&format!("{name}.input_scale"));
        if self.builder.file.info(&input_scale).is_ok() {
            self.builder.findings.borrow_mut().folded.insert(input_scale);
        }
        self.optional_weight(&format!("{name}.scale"), [count])
    }

    pub fn rms_norm(self, name: &str, x: Tensor<'g>) -> Result<Tensor<'g>> {
        Ok(self.plain_rms_norm(x)? * self.weight(&format!("{name}.weight"), [x.extent(-1)])?)
    }

    /// An RMS norm of `(T, streams, width)` in which each stream has a gain of its own.
    pub fn stream_norm(self, name: &str, streams: Tensor<'g>) -> Result<Tensor<'g>> {
        let shape = [streams.extent(-2), streams.extent(-1)];
        Ok(self.plain_rms_norm(streams)?
            * self.reshaped_weight(&format!("{name}.weight"), &shape)?)
    }

    /// An RMS norm without a gain.
    pub fn plain_rms_norm(self, x: Tensor<'g>) -> Result<Tensor<'g>> {
        Ok(x.rms_norm(self.rms_epsilon()?))
    }

    pub(super) fn rms_epsilon(self) -> Result<f32> {
        const KEY: &str = "attention.layer_norm_rms_epsilon";
        const OTHER: &str = "attention.layer_norm_epsilon";
        match self.settings().optional::<f32>(KEY)? {
            // A padding token's vector is 0, and must not turn into NaN.
            Some(0.0) => Ok(1e-20),
            // Nemotron's converter may write only the other key.
            None if self.settings().get(OTHER).is_some() => self.settings().positive(OTHER),
            _ => self.settings().positive(KEY),
        }
    }

    pub fn layer_norm(self, name: &str, x: Tensor<'g>) -> Result<Tensor<'g>> {
        Ok(self.unbiased_layer_norm(name, x)?
            + self.weight(&format!("{name}.bias"), [x.extent(-1)])?)
    }

    pub fn unbiased_layer_norm(self, name: &str, x: Tensor<'g>) -> Result<Tensor<'g>> {
        let eps = self.settings().positive("attention.layer_norm_epsilon")?;
        Ok(x.layer_norm(eps) * self.weight(&format!("{name}.weight"), [x.extent(-1)])?)
    }

    /// `down(activation(up(x)))`.
    pub fn feed_forward(
        self,
        x: Tensor<'g>,
        activation: fn(Tensor<'g>) -> Tensor<'g>,
    ) -> Result<Tensor<'g>> {
        self.ungated("", x, self.count("feed_forward_length")?, activation)
    }

    pub fn ungated(
        self,
        suffix: &str,
        x: Tensor<'g>,
        inner: usize,
        activation: fn(Tensor<'g>) -> Tensor<'g>,
    ) -> Result<Tensor<'g>> {
        self.note_width(inner);
        let up = self.linear(&format!("ffn_up{suffix}"), x, inner)?;
        self.linear(&format!("ffn_down{suffix}"), activation(up), self.sizes().width)
    }

    /// `down(gating(gate(x), up(x)))`.
    pub fn gated_feed_forward(self, x: Tensor<'g>, gating: impl Gating<'g>) -> Result<Tensor<'g>> {
        self.gated("", x, self.count("feed_forward_length")?, gating)
    }

    /// The same, where `ffn_up` holds the gate's rows and then its own.
    pub fn stacked_feed_forward(
        self,
        x: Tensor<'g>,
        gating: impl Gating<'g>,
    ) -> Result<Tensor<'g>> {
        let inner = self.count("feed_forward_length")?;
        self.note_width(inner);
        let [gate, up] = self.stacked_linear("ffn_up", x, [inner; 2])?;
        self.linear("ffn_down", gating(gate, up), self.sizes().width)
    }

    pub(super) fn gated(
        self,
        suffix: &str,
        x: Tensor<'g>,
        inner: usize,
        gating: impl Gating<'g>,
    ) -> Result<Tensor<'g>> {
        self.note_width(inner);
        let gate = self.linear(&format!("ffn_gate{suffix}"), x, inner)?;
        let up = self.linear(&format!("ffn_up{suffix}"), x, inner)?;
        self.linear(&format!("ffn_down{suffix}"), gating(gate, up), self.sizes().width)
    }
}
