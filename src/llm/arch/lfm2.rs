//! LFM2, dense or with experts: short gated convolutions, and attention in a few layers.

use crate::llm::blocks::{Norms, Router, Scope, SelfAttention};
use crate::{Pairing, Result, Tensor};

pub(super) fn lfm2(model: Scope<'_>) -> Result<Tensor<'_>> {
    let (rope, window) = (model.rope(Pairing::Halves)?, model.window()?);
    let attention = SelfAttention { norms: Norms::Heads, window, ..SelfAttention::rotary(&rope) };
    let mut x = model.token_vectors()?;
    for layer in model.layers() {
        let h = layer.rms_norm("attn_norm", x)?;
        let mixed = match layer.has_key_heads()? {
            true => layer.attention(h, attention)?,
            false => layer.short_convolution(h)?,
        };
        x = layer.keep_wanted(x + mixed);
        let router = Router { normalizes: true, ..layer.router()? };
        x = x + layer.dense_or_experts(layer.rms_norm("ffn_norm", x)?, router)?;
    }
    // Despite its name, this norm comes last.
    model.logits(model.rms_norm("token_embd_norm", x)?)
}
