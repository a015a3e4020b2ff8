//! Qwen3.5: gated delta nets, with gated attention in every fourth layer.

use crate::error::Result;
use crate::graph::{Pairing, Tensor};
use crate::llm::blocks::{Scope, SelfAttention, swiglu};

pub(super) fn qwen35(model: Scope<'_>) -> Result<Tensor<'_>> {
    // The sections share the pairs out among time, height and width, which in text are all equal.
    model.settings().dismiss("rope.dimension_sections");
    let rope = model.rope(Pairing::Halves)?;
    let attention = SelfAttention { head_norms: true, gated: true, ..SelfAttention::rotary(&rope) };
    let period = model.settings().optional_count("full_attention_interval")?.unwrap_or(4);
    let mut x = model.token_vectors()?;
    for layer in model.layers() {
        let h = layer.rms_norm("attn_norm", x)?;
        let mixed = match layer.ends_group_of(period) {
            true => layer.attention(h, attention)?,
            false => layer.gated_delta_net(h)?,
        };
        x = layer.keep_wanted(x + mixed);
        x = x + layer.gated_feed_forward(layer.rms_norm("post_attention_norm", x)?, swiglu)?;
    }
    model.logits(model.rms_norm("output_norm", x)?)
}
