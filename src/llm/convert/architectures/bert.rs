//! BERT, as a model that makes embeddings.

use crate::Result;
use crate::llm::convert::model::Model;
use crate::llm::convert::recipe::Change;

pub(super) fn describe(model: &mut Model) -> Result<()> {
    let config = model.config;
    config.assume("hidden_act", "gelu")?;
    config.assume("position_embedding_type", "absolute")?;
    config.assume("is_decoder", false)?;
    config.assume("add_cross_attention", false)?;

    model.copy_size("block_count", "num_hidden_layers")?;
    model.copy_size("attention.head_count", "num_attention_heads")?;
    model.copy_number("attention.layer_norm_epsilon", "layer_norm_eps", 1e-12)?;
    model.set("attention.causal", false);
    let vocabulary = model.copy_size("vocab_size", "vocab_size")?;
    let context = model.copy_size("context_length", "max_position_embeddings")?;
    let width = model.copy_size("embedding_length", "hidden_size")?;
    let inner = model.copy_size("feed_forward_length", "intermediate_size")?;
    let token_types = config.size("type_vocab_size", Some(2))?;
    model.metadata.insert("tokenizer.ggml.token_type_count", token_types as u32);

    model.weight("token_embd", "embeddings.word_embeddings", &[vocabulary, width])?;
    model.weight("position_embd", "embeddings.position_embeddings", &[context, width])?;
    model.weight("token_types", "embeddings.token_type_embeddings", &[token_types, width])?;
    model.module("token_embd_norm", "embeddings.LayerNorm", &[width], Change::None, true)?;
    let modules: [(_, _, &[usize]); 8] = [
        ("attn_q", "attention.self.query", &[width, width]),
        ("attn_k", "attention.self.key", &[width, width]),
        ("attn_v", "attention.self.value", &[width, width]),
        ("attn_output", "attention.output.dense", &[width, width]),
        ("attn_output_norm", "attention.output.LayerNorm", &[width]),
        ("ffn_up", "intermediate.dense", &[inner, width]),
        ("ffn_down", "output.dense", &[width, inner]),
        ("layer_output_norm", "output.LayerNorm", &[width]),
    ];
    model.layers("encoder.layer", |model| {
        let add = |(name, source, shape)| model.module(name, source, shape, Change::None, true);
        modules.into_iter().try_for_each(add)
    })?;

    // The heads of pretraining, which embeddings do not pass through, and the numbers 0, 1, 2...
    config.get("tie_word_embeddings");
    for pattern in ["cls.*", "*pooler.dense.weight", "*pooler.dense.bias", "*.position_ids"] {
        model.leave_out(pattern);
    }
    Ok(())
}
