//! Phi-3 and Phi-4: Llama with stacked projections.

use crate::llm::blocks::{Scope, SelfAttention, swiglu};
use crate::{Pairing, Result, Tensor};

pub(super) fn phi3(model: Scope<'_>) -> Result<Tensor<'_>> {
    let rope = model.rope(Pairing::Halves)?;
    let attention = SelfAttention { window: model.window()?, ..SelfAttention::rotary(&rope) };
    let mut x = model.token_vectors()?;
    for layer in model.layers() {
        let h = layer.rms_norm("attn_norm", x)?;
        x = layer.keep_wanted(x + layer.attention(h, attention)?);
        x = x + layer.stacked_feed_forward(layer.rms_norm("ffn_norm", x)?, swiglu)?;
    }
    model.logits(model.rms_norm("output_norm", x)?)
}
