//! BERT and XLM-RoBERTa, as models that make embeddings or rank pairs.

use crate::Result;
use crate::llm::convert::model::Model;
use crate::llm::convert::ranking;
use crate::llm::convert::recipe::Change;

pub(super) fn describe(model: &mut Model) -> Result<()> {
    encoder(model, 0, ["pooler.dense", "classifier"])
}

pub(super) fn xlm_roberta(model: &mut Model) -> Result<()> {
    // Positions count from after the padding token's id. GGUF leaves the rows before that out.
    let padding: u16 = model.config.optional("pad_token_id")?.unwrap_or(1);
    encoder(model, usize::from(padding) + 1, ["classifier.dense", "classifier.out_proj"])
}

/// `head` names the two layers of a reranker's head.
fn encoder(model: &mut Model, first_position: usize, head: [&str; 2]) -> Result<()> {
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
    let context = config.size("max_position_embeddings", None)?.saturating_sub(first_position);
    if context == 0 {
        return Err(
            config.error("max_position_embeddings", "leaves no position after pad_token_id")
        );
    }
    model.set_size("context_length", context);
    let width = model.copy_size("embedding_length", "hidden_size")?;
    let inner = model.copy_size("feed_forward_length", "intermediate_size")?;

    model.weight("token_embd", "embeddings.word_embeddings", &[vocabulary, width])?;
    let (positions, skip) = ("embeddings.position_embeddings", Change::SkipRows(first_position));
    model.module("position_embd", positions, &[context, width], skip, false)?;
    token_types(model, width)?;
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
    if ranking::has_classifier(config)? {
        model.module("cls", head[0], &[width, width], Change::None, true)?;
        ranking::classifier(model, head[1])?;
    }

    // The heads of pretraining, which embeddings do not pass through, and the numbers 0, 1, 2...
    config.get("tie_word_embeddings");
    let pooler = ["*pooler.dense.weight", "*pooler.dense.bias"];
    for pattern in ["cls.*", "lm_head.*", "*.position_ids"].into_iter().chain(pooler) {
        model.leave_out(pattern);
    }
    Ok(())
}

pub(super) fn token_types(model: &mut Model, width: usize) -> Result<()> {
    let count = model.config.size("type_vocab_size", Some(2))?;
    model.metadata.insert("tokenizer.ggml.token_type_count", count as u32);
    model.weight("token_types", "embeddings.token_type_embeddings", &[count, width])
}
