//! OLMo 2, whose norms follow its blocks, and OLMo 3, which adds sliding windows.

use crate::llm::blocks::{Norms, Scope, SelfAttention, swiglu};
use crate::{Pairing, Result, Tensor};

pub(super) fn olmo2(model: Scope<'_>) -> Result<Tensor<'_>> {
    let (rope, window) = (model.rope(Pairing::Halves)?, model.window()?);
    let window_rope = model.unscaled_window_rope_at(Pairing::Halves, model.rope_base()?)?;
    let global = SelfAttention { norms: Norms::Whole, ..SelfAttention::rotary(&rope) };
    let local = SelfAttention { rope: Some(&window_rope), window, ..global };
    let mut x = model.token_vectors()?;
    for layer in model.layers() {
        let attention = if window.is_some() && layer.slides(4)? { local } else { global };
        let attended = layer.attention(x, attention)?;
        x = layer.keep_wanted(x + layer.rms_norm("post_attention_norm", attended)?);
        x = x + layer.rms_norm("post_ffw_norm", layer.gated_feed_forward(x, swiglu)?)?;
    }
    model.logits(model.rms_norm("output_norm", x)?)
}
