//! Qwen3-Next and Qwen3.5: gated delta nets, with gated attention in every fourth layer.

use crate::llm::blocks::{Gate, Norms, Router, Scope, Sections, SelfAttention};
use crate::{Pairing, Result, Tensor};

pub(super) fn qwen35(model: Scope<'_>) -> Result<Tensor<'_>> {
    let rope = model.grid_rope(Pairing::Halves, Sections::Interleaved)?;
    let (norms, gate) = (Norms::Heads, Some(Gate::WithQueries));
    let attention = SelfAttention { norms, gate, ..SelfAttention::rotary(&rope) };
    let mut x = model.token_vectors()?;
    for layer in model.layers() {
        let h = layer.rms_norm("attn_norm", x)?;
        let mixed = match layer.is_delta_net()? {
            true => layer.gated_delta_net(h, Tensor::silu)?,
            false => layer.attention(h, attention)?,
        };
        x = layer.keep_wanted(x + mixed);
        let h = layer.rms_norm("post_attention_norm", x)?;
        x = x + layer.dense_or_experts(h, Router::SOFTMAX)?;
    }
    model.logits(model.rms_norm("output_norm", x)?)
}
