//! Nemotron-H: each layer is one block, which is Mamba-2, attention or a feed-forward network.

use crate::llm::blocks::{Router, Scope, Scoring, SelfAttention};
use crate::{Result, Tensor};

pub(super) fn nemotron_h(model: Scope<'_>) -> Result<Tensor<'_>> {
    let mut x = model.token_vectors()?;
    for layer in model.layers() {
        let h = layer.rms_norm("attn_norm", x)?;
        let feeds = !layer.is_mtp() && layer.optional_count("feed_forward_length")?.is_some();
        let y = if feeds {
            feed_forward(layer, h)?
        } else if layer.has_key_heads()? {
            layer.attention(h, SelfAttention::default())?
        } else {
            layer.state_space(h)?
        };
        x = layer.keep_wanted(x + y);
        // The file keeps both blocks of the MTP head in one layer.
        if layer.is_mtp() {
            x = x + feed_forward(layer, layer.rms_norm("post_attention_norm", x)?)?;
        }
    }
    // The MTP head's is an RMS norm too, as in NVIDIA's code. llama.cpp has a layer norm there.
    model.logits(model.rms_norm("output_norm", x)?)
}

fn feed_forward<'g>(layer: Scope<'g>, x: Tensor<'g>) -> Result<Tensor<'g>> {
    if !layer.has_experts() {
        return layer.feed_forward(x, squared_relu);
    }
    let choice = layer.route(x, Router { scoring: Scoring::Sigmoid, ..layer.router()? })?;
    // The experts may work on a shorter vector.
    let mixed = match layer.optional_count("moe_latent_size")? {
        None => layer.ungated_experts(x, choice, squared_relu)?,
        Some(len) => {
            let latent = layer.linear("ffn_latent_down", x, len)?;
            let mixed = layer.ungated_experts(latent, choice, squared_relu)?;
            layer.linear("ffn_latent_up", mixed, x.extent(1))?
        }
    };
    let shared = layer.count("expert_shared_feed_forward_length")?;
    Ok(mixed + layer.ungated("_shexp", x, shared, squared_relu)?)
}

fn squared_relu(x: Tensor<'_>) -> Tensor<'_> {
    let positive = x.relu();
    positive * positive
}
