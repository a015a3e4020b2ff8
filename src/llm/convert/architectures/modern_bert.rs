//! ModernBERT, as a model that makes embeddings or ranks pairs.

use crate::Result;
use crate::llm::convert::model::Model;
use crate::llm::convert::recipe::Change;
use crate::llm::convert::{ranking, rope};

/// Choices of kernels and of pretraining, and leftovers of BERT that the model does not read.
const INERT: &str = "classifier_activation classifier_bias classifier_pooling cls_token_id \
    decoder_bias deterministic_flash_attn initializer_cutoff_factor layer_norm_eps \
    position_embedding_type reference_compile repad_logits_with_grad sparse_pred_ignore_index \
    sparse_prediction tie_word_embeddings";

pub(super) fn describe(model: &mut Model) -> Result<()> {
    let config = model.config;
    INERT.split(' ').for_each(|key| _ = config.get(key));
    for key in ["attention_bias", "mlp_bias", "norm_bias", "is_causal", "causal_mask"] {
        config.assume(key, false)?;
    }
    choose(model, "hidden_activation", "hidden_activation", &["gelu", "silu"])?;
    model.copy_size("block_count", "num_hidden_layers")?;
    model.copy_size("context_length", "max_position_embeddings")?;
    model.copy_size("attention.head_count", "num_attention_heads")?;
    model.copy_number("attention.layer_norm_epsilon", "norm_eps", 1e-5)?;
    model.set("attention.causal", false);
    let vocabulary = model.copy_size("vocab_size", "vocab_size")?;
    let width = model.copy_size("embedding_length", "hidden_size")?;
    let inner = model.copy_size("feed_forward_length", "intermediate_size")?;
    windows(model)?;

    model.weight("token_embd", "embeddings.tok_embeddings", &[vocabulary, width])?;
    model.weight("token_embd_norm", "embeddings.norm", &[width])?;
    model.layers("layers", |model| {
        // The first layer has none.
        if model.has("attn_norm.weight") {
            model.weight("attn_norm", "attn_norm", &[width])?;
        }
        model.weight("attn_qkv", "attn.Wqkv", &[3 * width, width])?;
        model.weight("attn_output", "attn.Wo", &[width, width])?;
        model.weight("ffn_norm", "mlp_norm", &[width])?;
        model.weight("ffn_up", "mlp.Wi", &[2 * inner, width])?;
        model.weight("ffn_down", "mlp.Wo", &[width, inner])
    })?;
    model.weight("output_norm", "final_norm", &[width])?;

    if !ranking::has_classifier(config)? {
        ["head.*", "decoder.*"].into_iter().for_each(|pattern| model.leave_out(pattern));
        return Ok(());
    }
    choose(model, "classifier.activation", "classifier_activation", &["gelu", "silu", "tanh"])?;
    let pooling = match config.optional::<String>("classifier_pooling")?.as_deref() {
        Some("mean") => 1_u32,
        Some("cls") | None => 2,
        Some(other) => return Err(config.unsupported("classifier_pooling", other, "cls or mean")),
    };
    model.set("classifier.pooling_type", pooling);
    let has_bias = config.flag("classifier_bias", false)?;
    model.module("cls", "head.dense", &[width, width], Change::None, has_bias)?;
    model.weight("cls.norm", "head.norm", &[width])?;
    ranking::classifier(model, "classifier")
}

/// Copies a setting that is one of `names`, by default the first.
fn choose(model: &mut Model, key: &str, setting: &str, names: &[&str]) -> Result<()> {
    let name = model.config.optional(setting)?.unwrap_or_else(|| names[0].to_owned());
    if !names.contains(&name.as_str()) {
        return Err(model.config.unsupported(setting, name, names.join(" or ")));
    }
    model.set(key, name);
    Ok(())
}

/// The first layer of each period sees the whole text. The others have a rope base of their own.
fn windows(model: &mut Model) -> Result<()> {
    let config = model.config;
    let period = config.size("global_attn_every_n_layers", Some(3))?;
    let kinds: Vec<String> = config.optional("layer_types")?.unwrap_or_default();
    let is_usual = |(layer, kind): (usize, &String)| {
        kind == if layer.is_multiple_of(period) { "full_attention" } else { "sliding_attention" }
    };
    if !kinds.iter().enumerate().all(is_usual) {
        return Err(config.error("layer_types", "must agree with global_attn_every_n_layers"));
    }
    model.set_size("attention.sliding_window_pattern", period);
    model.set_size("attention.sliding_window", config.size("local_attention", Some(128))?);

    let both = rope::section(config)?;
    for (key, kind, old_name, usual) in [
        ("rope.freq_base", "full_attention", "global_rope_theta", 160_000.0),
        ("rope.freq_base_swa", "sliding_attention", "local_rope_theta", 10_000.0),
    ] {
        let usual = config.number(old_name, Some(usual))?;
        model.set(key, rope::plain_base(&both.section(kind)?, usual)?);
    }
    both.check_all_read()
}
