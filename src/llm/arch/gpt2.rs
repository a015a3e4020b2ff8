//! GPT-2: learned positions, layer norms and biases.

use crate::llm::blocks::{Scope, SelfAttention};
use crate::{Result, Tensor};

pub(super) fn gpt2(model: Scope<'_>) -> Result<Tensor<'_>> {
    let mut x = model.token_vectors()? + model.position_vectors()?;
    for layer in model.layers() {
        let h = layer.layer_norm("attn_norm", x)?;
        x = layer.keep_wanted(x + layer.attention(h, SelfAttention::default())?);
        x = x + layer.feed_forward(layer.layer_norm("ffn_norm", x)?, Tensor::gelu)?;
    }
    model.logits(model.layer_norm("output_norm", x)?)
}
