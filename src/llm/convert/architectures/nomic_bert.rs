//! Nomic BERT. Its settings have GPT-2's names, BERT's, or both.

use super::bert::token_types;
use crate::Result;
use crate::llm::convert::model::Model;
use crate::llm::convert::recipe::Change;
use crate::llm::convert::rope;

/// Experts are in the second of each so many layers.
pub(super) const EXPERT_PERIOD: &str = "moe_every_n_layers";

/// Switches of Nomic's own code that must be off.
const OFF: &str = "add_pooling_layer causal expert_choice_router moe_normalize_expert_weights \
    parallel_block parallel_block_tied_norm prenorm rotary_emb_interleaved \
    scale_attn_by_inverse_layer_idx use_rms_norm";

/// Its choices of kernels and of training.
const INERT: &str = "dense_seq_output fused_bias_fc fused_dropout_add_ln moe_impl \
    pad_vocab_size_multiple tie_word_embeddings use_flash_attn use_xentropy";

pub(super) fn dense(model: &mut Model) -> Result<()> {
    model.config.assume("activation_function", "swiglu")?;
    model.config.assume("hidden_act", "silu")?;
    let [width, inner] = all_but_feed_forward(model, false)?;
    model.layers("encoder.layers", |model| {
        model.weight("ffn_up", "mlp.fc11", &[inner, width])?;
        model.weight("ffn_gate", "mlp.fc12", &[inner, width])?;
        model.weight("ffn_down", "mlp.fc2", &[width, inner])
    })
}

pub(super) fn sparse(model: &mut Model) -> Result<()> {
    let config = model.config;
    config.required::<String>("activation_function")?;
    config.assume("activation_function", "gelu")?;
    config.assume("num_shared_experts", 0)?;
    config.assume("ffn_div", 1)?;
    let [width, inner] = all_but_feed_forward(model, true)?;
    let period = model.copy_size(EXPERT_PERIOD, EXPERT_PERIOD)?;
    let experts = model.copy_size("expert_count", "num_experts")?;
    if model.copy_size("expert_used_count", "moe_top_k")? > experts {
        return Err(config.error("moe_top_k", "is above num_experts"));
    }
    let mut biases = Vec::new();
    for index in model.layer_numbers() {
        model.in_layer(index, &format!("encoder.layers.{index}"), |model| {
            if index % period != 1 {
                model.module("ffn_up", "mlp.fc1", &[inner, width], Change::None, true)?;
                model.module("ffn_down", "mlp.fc2", &[width, inner], Change::None, true)?;
                biases.resize(biases.len() + width, 0.0);
                return Ok(());
            }
            biases.extend(model.read("mlp.experts.bias", &[width])?);
            model.weight("ffn_gate_inp", "mlp.router.layer", &[experts, width])?;
            let stored = &[experts * inner, width][..];
            let (up, down) = (("mlp.experts.mlp.w1", stored), ("mlp.experts.mlp.w2", stored));
            model.reshaped("ffn_up_exps.weight", up, &[experts, inner, width], Change::None)?;
            let shape = [experts, width, inner];
            model.reshaped("ffn_down_exps.weight", down, &shape, Change::Transpose)
        })?;
    }
    // llama.cpp has no place for these. It would refuse a tensor, but passes over a key.
    model.set("expert_sum_bias", biases);
    Ok(())
}

/// Returns the model's width, and that inside its feed-forward networks.
fn all_but_feed_forward(model: &mut Model, has_biases: bool) -> Result<[usize; 2]> {
    let config = model.config;
    OFF.split(' ').try_for_each(|key| config.assume(key, false))?;
    INERT.split(' ').for_each(|key| _ = config.get(key));
    for key in ["qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"] {
        config.assume(key, has_biases)?;
    }
    config.assume("rotary_emb_fraction", 1)?;
    config.assume("scale_attn_weights", true)?;

    let mut size = |key, name, old_name| -> Result<usize> {
        let size = config.size(name, config.optional(old_name)?)?;
        config.assume(old_name, size)?;
        model.set_size(key, size);
        Ok(size)
    };
    size("block_count", "num_hidden_layers", "n_layer")?;
    let heads = size("attention.head_count", "num_attention_heads", "n_head")?;
    let width = size("embedding_length", "hidden_size", "n_embd")?;
    let inner = size("feed_forward_length", "intermediate_size", "n_inner")?;
    config.assume("head_dim", width / heads)?;
    let trained = config.size("max_trained_positions", Some(2048))?;
    let mut context = config.size("max_position_embeddings", Some(trained))?;
    // Beyond the trained context, this asks for a rope base that grows with the text.
    if config.get("rotary_scaling_factor").is_some() {
        context = context.min(trained);
    }
    model.set_size("context_length", context.min(config.size("n_positions", Some(context))?));
    let epsilon = config.number("layer_norm_epsilon", Some(1e-12))?;
    model.copy_number("attention.layer_norm_epsilon", "layer_norm_eps", epsilon)?;
    model.set("attention.causal", false);
    let base = config.number("rotary_emb_base", Some(1000.0))?;
    model.set("rope.freq_base", rope::plain_base(&rope::section(config)?, base)?);

    let vocabulary = model.copy_size("vocab_size", "vocab_size")?;
    model.weight("token_embd", "embeddings.word_embeddings", &[vocabulary, width])?;
    token_types(model, width)?;
    model.module("token_embd_norm", "emb_ln", &[width], Change::None, true)?;
    model.leave_out("cls.*");
    model.layers("encoder.layers", |model| {
        model.module("attn_qkv", "attn.Wqkv", &[3 * width, width], Change::None, has_biases)?;
        model.module("attn_output", "attn.out_proj", &[width, width], Change::None, has_biases)?;
        model.module("attn_output_norm", "norm1", &[width], Change::None, true)?;
        model.module("layer_output_norm", "norm2", &[width], Change::None, true)
    })?;
    Ok([width, inner])
}
