//! Nomic BERT. Its settings have GPT-2's names, BERT's, or both.

use super::bert::token_types;
use crate::Result;
use crate::llm::convert::model::Model;
use crate::llm::convert::recipe::Change;
use crate::llm::convert::rope;

/// Switches of Nomic's own code that must be off.
const OFF: &str = "causal mlp_fc1_bias mlp_fc2_bias parallel_block parallel_block_tied_norm prenorm \
    qkv_proj_bias rotary_emb_interleaved scale_attn_by_inverse_layer_idx use_rms_norm";

/// Its choices of kernels and of training, and what applies only beyond the trained context.
const INERT: &str = "dense_seq_output fused_bias_fc fused_dropout_add_ln pad_vocab_size_multiple \
    rotary_scaling_factor tie_word_embeddings use_flash_attn use_xentropy";

pub(super) fn describe(model: &mut Model) -> Result<()> {
    let config = model.config;
    OFF.split(' ').try_for_each(|key| config.assume(key, false))?;
    INERT.split(' ').for_each(|key| _ = config.get(key));
    config.assume("moe_every_n_layers", 0)?;
    config.assume("activation_function", "swiglu")?;
    config.assume("hidden_act", "silu")?;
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
    let context = config.size("max_position_embeddings", Some(trained))?;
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
        model.weight("attn_qkv", "attn.Wqkv", &[3 * width, width])?;
        model.weight("attn_output", "attn.out_proj", &[width, width])?;
        model.module("attn_output_norm", "norm1", &[width], Change::None, true)?;
        model.weight("ffn_up", "mlp.fc11", &[inner, width])?;
        model.weight("ffn_gate", "mlp.fc12", &[inner, width])?;
        model.weight("ffn_down", "mlp.fc2", &[width, inner])?;
        model.module("layer_output_norm", "norm2", &[width], Change::None, true)
    })
}
