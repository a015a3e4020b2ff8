//! Llama, Mistral and Mixtral, and the Qwen models, which differ only in their attention.

use crate::llm::blocks::{Scope, SelfAttention, swiglu};
use crate::{Pairing, Result, Tensor};

pub(super) fn llama(model: Scope<'_>) -> Result<Tensor<'_>> {
    let rope = model.rope(Pairing::Adjacent)?;
    decoder(model, SelfAttention { window: model.window()?, ..SelfAttention::rotary(&rope) })
}

pub(super) fn qwen2(model: Scope<'_>) -> Result<Tensor<'_>> {
    decoder(model, SelfAttention::rotary(&model.rope(Pairing::Halves)?))
}

pub(super) fn qwen3(model: Scope<'_>) -> Result<Tensor<'_>> {
    let rope = model.rope(Pairing::Halves)?;
    decoder(model, SelfAttention { head_norms: true, ..SelfAttention::rotary(&rope) })
}

fn decoder<'g>(model: Scope<'g>, attention: SelfAttention<'_, 'g>) -> Result<Tensor<'g>> {
    let mut x = model.token_vectors()?;
    for layer in model.layers() {
        x = layer.keep_wanted(x + layer.attention(layer.rms_norm("attn_norm", x)?, attention)?);
        let h = layer.rms_norm("ffn_norm", x)?;
        x = x + match layer.has_experts()? {
            true => layer.experts(h, swiglu)?,
            false => layer.gated_feed_forward(h, swiglu)?,
        };
    }
    model.logits(model.rms_norm("output_norm", x)?)
}
