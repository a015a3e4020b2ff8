//! BERT: an encoder with a norm after each residual sum.

use crate::llm::blocks::{Scope, SelfAttention};
use crate::{Result, Tensor};

pub(super) fn bert(model: Scope<'_>) -> Result<Tensor<'_>> {
    let x = model.in_first_sentence(model.token_vectors()?)? + model.position_vectors()?;
    let mut x = model.layer_norm("token_embd_norm", x)?;
    for layer in model.layers() {
        x = layer.keep_wanted(x + layer.attention(x, SelfAttention::default())?);
        x = layer.layer_norm("attn_output_norm", x)?;
        x = layer.layer_norm("layer_output_norm", x + layer.feed_forward(x, Tensor::gelu_erf)?)?;
    }
    Ok(x)
}
