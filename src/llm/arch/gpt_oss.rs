//! gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases.

use crate::llm::blocks::{Router, Scope, SelfAttention};
use crate::{Attention, Pairing, Result, Tensor};

pub(super) fn gpt_oss(model: Scope<'_>) -> Result<Tensor<'_>> {
    let (rope, window_rope) = (model.rope(Pairing::Halves)?, model.window_rope(Pairing::Halves)?);
    let window = Some(model.settings().count("attention.sliding_window")?);
    let mut x = model.token_vectors()?;
    for layer in model.layers() {
        let mut attention = match layer.slides(2)? {
            true => SelfAttention { window, ..SelfAttention::rotary(&window_rope) },
            false => SelfAttention::rotary(&rope),
        };
        let sinks = layer.weight("attn_sinks.weight", [layer.heads()?.count])?;
        attention.scores = Attention::new().sinks(sinks);
        x = layer.keep_wanted(x + layer.attention(layer.rms_norm("attn_norm", x)?, attention)?);
        x = x + layer.experts(
            layer.rms_norm("post_attention_norm", x)?,
            Router::SOFTMAX,
            clamped_swiglu,
        )?;
    }
    model.logits(model.rms_norm("output_norm", x)?)
}

fn clamped_swiglu<'g>(gate: Tensor<'g>, up: Tensor<'g>) -> Tensor<'g> {
    gate.swiglu_oai(up, 1.702, 7.0)
}
