//! Granite, dense or with experts: Llama with four constant factors. In the hybrids, most layers
//! have Mamba-2 in place of attention.

use crate::llm::blocks::{Router, Scope, SelfAttention};
use crate::{Pairing, Result, Tensor};

pub(super) fn granite(model: Scope<'_>) -> Result<Tensor<'_>> {
    let settings = model.settings();
    let embedding_scale = settings.optional_positive("embedding_scale")?.unwrap_or(1.0);
    let residual_scale = settings.optional_positive("residual_scale")?.unwrap_or(1.0);
    let logit_scale = settings.positive("logit_scale")?;
    // Except in `granitemoe`, this key says whether there is a rotation at all.
    let rotates = settings.architecture() == "granitemoe"
        || settings.optional("rope.scaling.finetuned")?.unwrap_or(true);
    let rope = model.rope(Pairing::Adjacent)?;
    let attention = SelfAttention { rope: rotates.then_some(&rope), ..SelfAttention::default() };

    let mut x = model.token_vectors()? * embedding_scale;
    for layer in model.layers() {
        let h = layer.rms_norm("attn_norm", x)?;
        let mixed = match layer.has("ssm_in.weight") {
            true => layer.state_space(h)?,
            false => layer.attention(h, attention)?,
        };
        x = layer.keep_wanted(x + mixed * residual_scale);
        let fed = layer.dense_or_experts(layer.rms_norm("ffn_norm", x)?, Router::SOFTMAX)?;
        x = x + fed * residual_scale;
    }
    model.adjusted_logits(model.rms_norm("output_norm", x)?, |logits| logits / logit_scale)
}
