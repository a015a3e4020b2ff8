//! GLM-4, with norms on both sides of each block, and GLM-4.5, with DeepSeek-V3's experts.

use crate::llm::blocks::{Norms, Scope, Sections, SelfAttention, swiglu};
use crate::{Pairing, Result, Tensor};

pub(super) fn glm4(model: Scope<'_>) -> Result<Tensor<'_>> {
    // The converter reorders the heads of the models that read images.
    let pairing =
        if model.rope_sections()?.is_some() { Pairing::Halves } else { Pairing::Adjacent };
    let rope = model.grid_rope(pairing, Sections::Consecutive)?;
    let mut x = model.token_vectors()?;
    for layer in model.layers() {
        let h = layer.rms_norm("attn_norm", x)?;
        let attended = layer.attention(h, SelfAttention::rotary(&rope))?;
        x = layer.keep_wanted(x + layer.rms_norm("post_attention_norm", attended)?);
        let fed = layer.stacked_feed_forward(layer.rms_norm("ffn_norm", x)?, swiglu)?;
        x = x + layer.rms_norm("post_ffw_norm", fed)?;
    }
    model.logits(model.rms_norm("output_norm", x)?)
}

pub(super) fn glm4_moe(model: Scope<'_>) -> Result<Tensor<'_>> {
    let rope = model.grid_rope(Pairing::Halves, Sections::Consecutive)?;
    let mut x = model.token_vectors()?;
    for layer in model.layers() {
        let norms = if layer.has("attn_q_norm.weight") { Norms::Heads } else { Norms::None };
        let attention = SelfAttention { norms, ..SelfAttention::rotary(&rope) };
        x = layer.keep_wanted(x + layer.attention(layer.rms_norm("attn_norm", x)?, attention)?);
        let h = layer.rms_norm("post_attention_norm", x)?;
        x = x + layer.dense_or_experts(h, layer.router()?)?;
    }
    model.logits(model.rms_norm("output_norm", x)?)
}
