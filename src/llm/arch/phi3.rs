//! Phi-3 and Phi-4: Llama with stacked projections.

use crate::error::Result;
use crate::graph::{Pairing, Tensor};
use crate::llm::blocks::{Scope, SelfAttention, swiglu};

pub(super) fn phi3(model: Scope<'_>) -> Result<Tensor<'_>> {
    // Converters have written this key wrongly in several ways, and llama.cpp applies no window.
    model.settings().dismiss("attention.sliding_window");
    let rope = model.rope(Pairing::Halves)?;
    let mut x = model.token_vectors()?;
    for layer in model.layers() {
        let h = layer.rms_norm("attn_norm", x)?;
        x = layer.keep_wanted(x + layer.attention(h, SelfAttention::rotary(&rope))?);
        x = x + layer.stacked_feed_forward(layer.rms_norm("ffn_norm", x)?, swiglu)?;
    }
    model.logits(model.rms_norm("output_norm", x)?)
}
