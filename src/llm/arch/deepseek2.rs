//! DeepSeek-V2 and V3, Mistral 4 and their kin: latent attention, and many small experts.

use crate::llm::blocks::Scope;
use crate::{Pairing, Result, Tensor};

pub(super) fn deepseek2(model: Scope<'_>) -> Result<Tensor<'_>> {
    let (rope, temperature) = (model.rope(Pairing::Adjacent)?, model.temperature()?);
    let mut x = model.token_vectors()?;
    for layer in model.layers() {
        let h = layer.rms_norm("attn_norm", x)?;
        x = layer.keep_wanted(x + layer.latent_attention(h, &rope, temperature)?);
        x = x + layer.dense_or_experts(layer.rms_norm("ffn_norm", x)?, layer.router()?)?;
    }
    model.logits(model.rms_norm("output_norm", x)?)
}
