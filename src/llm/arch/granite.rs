//! Granite, dense or with experts: Llama with four constant factors.

use crate::llm::blocks::{Scope, SelfAttention, swiglu};
use crate::{Pairing, Result, Tensor};

pub(super) fn granite(model: Scope<'_>) -> Result<Tensor<'_>> {
    let settings = model.settings();
    let embedding_scale = settings.optional_positive("embedding_scale")?.unwrap_or(1.0);
    let residual_scale = settings.optional_positive("residual_scale")?.unwrap_or(1.0);
    let logit_scale = settings.positive("logit_scale")?;
    // In a dense model, this key says whether there is a rotation at all.
    let rotates = settings.architecture() == "granitemoe"
        || settings.optional("rope.scaling.finetuned")?.unwrap_or(true);
    let rope = model.rope(Pairing::Adjacent)?;
    let attention = SelfAttention { rope: rotates.then_some(&rope), ..SelfAttention::default() };

    let mut x = model.token_vectors()? * embedding_scale;
    for layer in model.layers() {
        let attended = layer.attention(layer.rms_norm("attn_norm", x)?, attention)?;
        x = layer.keep_wanted(x + attended * residual_scale);
        let h = layer.rms_norm("ffn_norm", x)?;
        let fed = match layer.has_experts()? {
            true => layer.experts(h, swiglu)?,
            false => layer.gated_feed_forward(h, swiglu)?,
        };
        x = x + fed * residual_scale;
    }
    model.adjusted_logits(model.rms_norm("output_norm", x)?, |logits| logits / logit_scale)
}
