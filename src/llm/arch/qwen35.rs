//! Qwen3.5: gated delta nets, with gated attention in every fourth layer.

use crate::llm::blocks::{Scope, Sections, SelfAttention, swiglu};
use crate::{Pairing, Result, Tensor};

pub(super) fn qwen35(model: Scope<'_>) -> Result<Tensor<'_>> {
    let rope = model.grid_rope(Pairing::Halves, Sections::Interleaved)?;
    let attention = SelfAttention { head_norms: true, gated: true, ..SelfAttention::rotary(&rope) };
    let period = model.settings().optional_count("full_attention_interval")?.unwrap_or(4);
    let mut x = model.token_vectors()?;
    for layer in model.layers() {
        let h = layer.rms_norm("attn_norm", x)?;
        let is_recurrent = !layer.is_mtp()
            && layer.flag("attention.recurrent_layers")?.unwrap_or(!layer.ends_group_of(period));
        let mixed = match is_recurrent {
            true => layer.gated_delta_net(h)?,
            false => layer.attention(h, attention)?,
        };
        x = layer.keep_wanted(x + mixed);
        x = x + layer.gated_feed_forward(layer.rms_norm("post_attention_norm", x)?, swiglu)?;
    }
    model.logits(model.rms_norm("output_norm", x)?)
}
