//! Muse Glimmer: Gemma's norms round gated attention, whose global layers have no rotation.

use crate::llm::blocks::{Gate, Norms, Scope, SelfAttention, soft_cap, swiglu};
use crate::{Pairing, Result, Tensor};

pub(super) fn muse_glimmer<'g>(model: Scope<'g>) -> Result<Tensor<'g>> {
    let (settings, rope) = (model.settings(), model.window_rope(Pairing::Adjacent)?);
    let (norms, gate) = (Norms::Heads, Some(Gate::OwnMatrix));
    let global = SelfAttention { norms, gate, ..SelfAttention::default() };
    let window = Some(model.count("attention.sliding_window")?);
    let local = SelfAttention { rope: Some(&rope), window, ..global };

    let mut x = model.plain_rms_norm(model.token_vectors()?)?;
    for layer in model.layers() {
        // The file does not record the epsilon of these norms.
        let post_norm = |name, y: Tensor<'g>| -> Result<Tensor<'g>> {
            Ok(y.rms_norm(1e-8) * layer.weight(name, [y.extent(1)])?)
        };
        let attention = if layer.slides(4)? { local } else { global };
        let attended = layer.attention(layer.rms_norm("attn_norm", x)?, attention)?;
        x = layer.keep_wanted(x + post_norm("post_attention_norm.weight", attended)?);
        let fed = layer.gated_feed_forward(layer.rms_norm("ffn_norm", x)?, swiglu)?;
        x = x + post_norm("post_ffw_norm.weight", fed)?;
    }
    let scale = settings.positive("logit_scale")?;
    let cap = settings.optional_positive("final_logit_softcapping")?;
    model.adjusted_logits(model.rms_norm("output_norm", x)?, |logits| soft_cap(logits * scale, cap))
}
