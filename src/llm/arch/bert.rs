//! BERT and Nomic BERT: encoders with a norm after each residual sum. XLM-RoBERTa's files are BERT's.

use crate::llm::blocks::{Router, Scope, SelfAttention, swiglu};
use crate::{Pairing, Result, Tensor};

pub(super) fn bert(model: Scope<'_>) -> Result<Tensor<'_>> {
    let x = model.with_token_types(model.token_vectors()?)? + model.position_vectors()?;
    encoder(model, x, SelfAttention::default(), |layer, x| layer.feed_forward(x, Tensor::gelu_erf))
}

pub(super) fn nomic_bert(model: Scope<'_>) -> Result<Tensor<'_>> {
    let (x, rope) = (model.with_token_types(model.token_vectors()?)?, model.rope(Pairing::Halves)?);
    encoder(model, x, SelfAttention::rotary(&rope), |layer, x| layer.gated_feed_forward(x, swiglu))
}

/// Every other layer has experts, whose scores are not made to sum to 1.
pub(super) fn nomic_bert_moe(model: Scope<'_>) -> Result<Tensor<'_>> {
    let (x, rope) = (model.with_token_types(model.token_vectors()?)?, model.rope(Pairing::Halves)?);
    let router = Router { normalizes: false, ..Router::SOFTMAX };
    encoder(model, x, SelfAttention::rotary(&rope), |layer, x| match layer.has_experts() {
        true => {
            let sum = layer.ungated_experts(x, layer.route(x, router)?, Tensor::gelu_erf)?;
            with_sum_bias(layer, sum)
        }
        false => layer.feed_forward(x, Tensor::gelu_erf),
    })
}

/// The key lists a row for each layer. llama.cpp's converter drops this bias.
fn with_sum_bias<'g>(layer: Scope<'g>, sum: Tensor<'g>) -> Result<Tensor<'g>> {
    const KEY: &str = "expert_sum_bias";
    let Some(biases) = layer.settings().optional::<Vec<f32>>(KEY)? else { return Ok(sum) };
    let (layers, width) = (layer.sizes().layers, layer.sizes().width);
    if biases.len() != layers * width || !biases.iter().all(|bias| bias.is_finite()) {
        return Err(layer
            .settings()
            .error(KEY, format!("must be {layers} by {width} finite numbers")));
    }
    Ok(sum + sum.graph().constant(&biases[layer.index() * width..][..width], [width]))
}

fn encoder<'g>(
    model: Scope<'g>,
    x: Tensor<'g>,
    attention: SelfAttention<'_, 'g>,
    feed_forward: impl Fn(Scope<'g>, Tensor<'g>) -> Result<Tensor<'g>>,
) -> Result<Tensor<'g>> {
    let mut x = model.layer_norm("token_embd_norm", x)?;
    for layer in model.layers() {
        x = layer.keep_wanted(x + layer.attention(x, attention)?);
        x = layer.layer_norm("attn_output_norm", x)?;
        x = layer.layer_norm("layer_output_norm", x + feed_forward(layer, x)?)?;
    }
    Ok(x)
}
