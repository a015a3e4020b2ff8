//! Gemma 4: Gemma 3 with longer heads in its global layers. The small models add an embedding for
//! each layer and share caches. A larger one has experts beside each feed-forward network.

use crate::llm::blocks::{Norms, Router, Scope, SelfAttention, geglu, soft_cap};
use crate::{Attention, Pairing, Result, Tensor};

const SHARING: &str = "attention.shared_kv_layers";

pub(super) fn gemma4(model: Scope<'_>) -> Result<Tensor<'_>> {
    let mut x = model.scaled_token_vectors((model.sizes().width as f32).sqrt())?;
    let layer_inputs = layer_inputs(model, x)?;
    let rope = model.rope(Pairing::Halves)?;
    let window_rope = model.unscaled_window_rope(Pairing::Halves)?;
    let (norms, scores) = (Norms::HeadsAndValues, Attention::new().scale(1.0));
    let global = SelfAttention { norms, scores, ..SelfAttention::rotary(&rope) };
    let local = SelfAttention {
        rope: Some(&window_rope),
        window: Some(model.count("attention.sliding_window")?),
        // llama.cpp's files do not say. The models with embeddings for each layer are causal.
        sees_whole_images: (model.settings().optional("attention.bidirectional_images")?)
            .unwrap_or(layer_inputs.is_none()),
        ..global
    };
    // The last layers keep no cache. Each reads that of the latest layer of its kind which does.
    let sharing = model.optional_count(SHARING)?.unwrap_or(0);
    let mut latest_caches = [None; 2];
    for layer in model.layers() {
        let slides = layer.slides(6)?;
        let latest = &mut latest_caches[usize::from(slides)];
        let shares = layer.index() + sharing >= model.sizes().layers;
        if shares && latest.is_none() {
            let complaint = format!("is {sharing}, which leaves layer {} no cache", layer.index());
            return Err(model.settings().error(SHARING, complaint));
        }
        let attention = if slides { local } else { global };
        let attention = SelfAttention { shared_cache: latest.filter(|_| shares), ..attention };
        let h = layer.rms_norm("attn_norm", x)?;
        let (attended, cache) = layer.attention_and_cache(h, attention)?;
        *latest = Some(cache);
        x = x + layer.rms_norm("post_attention_norm", attended)?;
        // Once the last cache is written, no token has a bearing on another.
        if layer.index() + 1 + sharing == model.sizes().layers {
            x = layer.drop_unwanted(x);
        }
        x = x + layer.rms_norm("post_ffw_norm", feed_forward(layer, x)?)?;
        if let Some(inputs) = layer_inputs {
            let own = layer.wanted(inputs.slice(1, layer.index()..=layer.index()).squeeze(1));
            let gated = geglu(layer.linear("inp_gate", x, own.extent(1))?, own);
            x = x + layer.rms_norm("post_norm", layer.linear("proj", gated, x.extent(1))?)?;
        }
        x = layer.optional_weight("layer_output_scale.weight", [1])?.map_or(x, |scale| x * scale);
    }
    let cap = model.settings().optional_positive("final_logit_softcapping")?;
    model.adjusted_logits(model.rms_norm("output_norm", x)?, |logits| soft_cap(logits, cap))
}

/// `(tokens, layers, length)`: a second embedding of each token, and a projection of the first.
fn layer_inputs<'g>(model: Scope<'g>, x: Tensor<'g>) -> Result<Option<Tensor<'g>>> {
    let Some(len) = model.optional_count("embedding_length_per_layer_input")? else {
        return Ok(None);
    };
    let (layers, width) = (model.sizes().layers, model.sizes().width);
    let shape = [x.extent(0), layers, len];
    let own = model.further_embeddings("per_layer_token_embd.weight", layers * len)?;
    let projected = model.linear("per_layer_model_proj", x, layers * len)? / (width as f32).sqrt();
    let projected = model.rms_norm("per_layer_proj_norm", projected.reshape(shape))?;
    Ok(Some((projected + own.reshape(shape) * (len as f32).sqrt()) * 0.5_f32.sqrt()))
}

fn feed_forward<'g>(layer: Scope<'g>, x: Tensor<'g>) -> Result<Tensor<'g>> {
    let dense = layer.gated_feed_forward(layer.rms_norm("ffn_norm", x)?, geglu)?;
    if !layer.has_experts() {
        return Ok(dense);
    }
    let (count, width) = (layer.count("expert_count")?, x.extent(1));
    // Three norms of one view would be merged, and then none could join the product after it.
    let [for_router, for_experts] = [x.unsqueeze(1).unsqueeze(1), x.unsqueeze(1)];
    let h = layer.plain_rms_norm(for_router)? * layer.weight("ffn_gate_inp.scale", [width])?;
    let logits = h.reshape(x.shape()).linear(layer.weight("ffn_gate_inp.weight", [count, width])?);
    let choice = layer.choose(logits / (width as f32).sqrt(), Router::SOFTMAX)?;
    let h = layer.rms_norm("pre_ffw_norm_2", for_experts)?.squeeze(1);
    let mixed = layer.chosen_experts(h, choice, geglu)?;
    Ok(layer.rms_norm("post_ffw_norm_1", dense)? + layer.rms_norm("post_ffw_norm_2", mixed)?)
}
