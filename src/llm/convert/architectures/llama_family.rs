//! Llama and its relatives, each as its differences from the plain decoder.

use serde_json::json;

use super::decoder::{Decoder, FeedForward, PLAIN};
use crate::Result;
use crate::llm::convert::config::Config;
use crate::llm::convert::model::Model;
use crate::llm::convert::nested::DEEPSTACK;
use crate::llm::convert::recipe::Change;
use crate::llm::convert::rope::{self, Rope};

const LLAMA: Decoder = Decoder {
    rope: Rope { scalings: &["linear", "yarn", "llama3"], ..PLAIN.rope },
    rotates_neighbours: true,
    ..PLAIN
};

const QWEN3: Decoder = Decoder { head_norms: true, ..PLAIN };

pub(super) const GEMMA: Decoder = Decoder {
    activation: ("hidden_activation", "gelu_pytorch_tanh"),
    norms: &[
        ("attn_norm", "input_layernorm"),
        ("post_attention_norm", "post_attention_layernorm"),
        ("ffn_norm", "pre_feedforward_layernorm"),
        ("post_ffw_norm", "post_feedforward_layernorm"),
    ],
    norm_change: Change::AddOne,
    default_head_len: Some(256),
    default_tied: true,
    ..PLAIN
};

const MERGED_EXPERTS: [&str; 2] = ["experts.gate_up_proj", "experts.down_proj"];

pub(super) const QWEN_EXPERTS: FeedForward = FeedForward::Experts {
    width: "moe_intermediate_size",
    module: "mlp",
    router: "gate",
    separate: ["gate_proj", "up_proj", "down_proj"],
    merged: MERGED_EXPERTS,
};

/// Llama with the biases that the settings ask for.
fn biased_llama(config: &Config) -> Result<Decoder> {
    let bias = config.flag("attention_bias", false)?;
    let feed_forward = FeedForward::Gated { bias: config.flag("mlp_bias", false)? };
    Ok(Decoder { qkv_bias: bias, output_bias: bias, feed_forward, ..LLAMA })
}

pub(super) fn llama(model: &mut Model) -> Result<()> {
    biased_llama(model.config)?.describe(model)
}

pub(super) fn mistral(model: &mut Model) -> Result<()> {
    LLAMA.describe(model)?;
    let is_set = model.config.mentions("sliding_window");
    sliding_window(model, if is_set { None } else { Some(4096) })
}

pub(super) fn mixtral(model: &mut Model) -> Result<()> {
    let feed_forward = FeedForward::Experts {
        width: "intermediate_size",
        module: "block_sparse_moe",
        router: "gate",
        separate: ["w1", "w3", "w2"],
        merged: MERGED_EXPERTS,
    };
    let rope = Rope { default_base: 1e6, ..LLAMA.rope };
    Decoder { feed_forward, rope, default_epsilon: 1e-5, ..LLAMA }.describe(model)?;
    sliding_window(model, None)
}

/// The window of every layer, if it is shorter than the context.
fn sliding_window(model: &mut Model, default: Option<usize>) -> Result<()> {
    let context = model.size("context_length");
    let window = model.config.size("sliding_window", default.or(Some(context)))?;
    if window < context {
        model.set_size("attention.sliding_window", window);
    }
    Ok(())
}

pub(super) fn granite(model: &mut Model) -> Result<()> {
    biased_llama(model.config)?.describe(model)?;
    granite_scales(model)
}

pub(super) fn granite_moe(model: &mut Model) -> Result<()> {
    let feed_forward = FeedForward::Experts {
        width: "intermediate_size",
        module: "block_sparse_moe",
        router: "router.layer",
        separate: ["gate_proj", "up_proj", "down_proj"],
        merged: ["input_linear.weight", "output_linear.weight"],
    };
    Decoder { feed_forward, ..biased_llama(model.config)? }.describe(model)?;
    granite_scales(model)
}

fn granite_scales(model: &mut Model) -> Result<()> {
    model.copy_number("attention.scale", "attention_multiplier", 1.0)?;
    model.copy_number("embedding_scale", "embedding_multiplier", 1.0)?;
    model.copy_number("residual_scale", "residual_multiplier", 1.0)?;
    model.copy_number("logit_scale", "logits_scaling", 1.0)
}

pub(super) fn qwen2(model: &mut Model) -> Result<()> {
    Decoder { qkv_bias: true, ..PLAIN }.describe(model)?;
    model.config.assume("use_mrope", false)?;
    qwen_has_no_window(model)
}

pub(super) fn qwen3(model: &mut Model) -> Result<()> {
    Decoder { default_head_len: Some(128), ..QWEN3 }.describe(model)?;
    qwen_has_no_window(model)
}

pub(super) fn qwen3_moe(model: &mut Model) -> Result<()> {
    check_qwen_experts(model.config, false)?;
    Decoder { feed_forward: QWEN_EXPERTS, ..QWEN3 }.describe(model)?;
    qwen_has_no_window(model)
}

/// Every layer must have experts, whose weights sum to 1. `normalizes` is the default for that.
pub(super) fn check_qwen_experts(config: &Config, normalizes: bool) -> Result<()> {
    config.assume("decoder_sparse_step", 1)?;
    config.assume("mlp_only_layers", json!([]))?;
    match config.flag("norm_topk_prob", normalizes)? {
        true => Ok(()),
        false => Err(config.unsupported("norm_topk_prob", false, true)),
    }
}

pub(super) fn qwen3_vl(model: &mut Model) -> Result<()> {
    qwen3_with_images(model, Decoder { default_head_len: Some(128), ..QWEN3 })
}

pub(super) fn qwen3_vl_moe(model: &mut Model) -> Result<()> {
    check_qwen_experts(model.config, true)?;
    qwen3_with_images(model, Decoder { feed_forward: QWEN_EXPERTS, ..QWEN3 })
}

fn qwen3_with_images(model: &mut Model, mut decoder: Decoder) -> Result<()> {
    let rope = rope::section(model.config)?;
    rope::interleaved_sections(model, &rope, [24, 20, 20])?;
    decoder.rope.default_base = 5e5;
    decoder.describe_with_rope(model, &rope)?;
    let deepstack: Vec<usize> = model.config.optional(DEEPSTACK)?.unwrap_or_default();
    model.set_size("n_deepstack_layers", deepstack.len());
    qwen_has_no_window(model)
}

fn qwen_has_no_window(model: &Model) -> Result<()> {
    model.config.assume("use_sliding_window", false)?;
    // These two then have no effect.
    model.config.get("sliding_window");
    model.config.get("max_window_layers");
    match sliding_layers(model, 1)? {
        None => Ok(()),
        Some(_) => Err(model.config.error("layer_types", "must all be full_attention")),
    }
}

/// Which layers slide their window, unless that is all but every `usual`th one.
fn sliding_layers(model: &Model, usual: usize) -> Result<Option<Vec<bool>>> {
    let (config, layers) = (model.config, model.size("block_count"));
    let every = |period: usize| (1..=layers).map(move |layer| !layer.is_multiple_of(period));
    let period = config.size("_sliding_window_pattern", Some(usual))?;
    let period = config.size("sliding_window_pattern", Some(period))?;
    let listed = config.layer_kinds(layers, "sliding_attention")?;
    let slides = listed.unwrap_or_else(|| every(period).collect());
    Ok((!slides.iter().copied().eq(every(usual))).then_some(slides))
}

pub(super) fn phi3(model: &mut Model) -> Result<()> {
    let config = model.config;
    let rope = Rope { scalings: &["longrope", "su"], partial: true, ..PLAIN.rope };
    let feed_forward = FeedForward::Fused;
    Decoder { rope, fused_qkv: true, feed_forward, default_epsilon: 1e-5, ..PLAIN }
        .describe(model)?;
    // Phi-4-mini lists these, with values that change nothing.
    config.assume("lm_head_bias", false)?;
    config.assume("full_attn_mod", 1)?;
    config.assume("interpolate_factor", 1)?;
    let context = model.size("context_length");
    let window = config.size("sliding_window", Some(context))?;
    model.set_size("attention.sliding_window", if window < context { window } else { 0 });
    Ok(())
}

pub(super) fn gemma2(model: &mut Model) -> Result<()> {
    let config = model.config;
    GEMMA.describe(model)?;
    if model.recipes.iter().any(|tensor| tensor.name == "output.weight") {
        return Err(config.error("tie_word_embeddings", "must hold: gemma2 has no output matrix"));
    }
    for (key, default) in [("attn_logit_softcapping", 50.0), ("final_logit_softcapping", 30.0)] {
        if config.mentions(key) && config.get(key).is_none() {
            return Err(config.unsupported(key, "null", "a number"));
        }
        model.copy_number(key, key, default)?;
    }
    config.assume("use_bidirectional_attention", false)?;
    gemma_attention(model, 2, 46)
}

pub(super) fn gemma3(model: &mut Model) -> Result<()> {
    let config = model.config;
    // Sliding layers have a base of their own, and no scaling.
    let both = rope::section(config)?;
    let base = config.number("rope_local_base_freq", Some(1e4))?;
    model.set("rope.freq_base_swa", rope::plain_base(&both.section("sliding_attention")?, base)?);

    let rope = Rope { default_base: 1e6, scalings: &["linear"], ..GEMMA.rope };
    let decoder = Decoder { rope, head_norms: true, ..GEMMA };
    if both.mentions("full_attention") {
        decoder.describe_with_rope(model, &both.section("full_attention")?)?;
        both.check_all_read()?;
    } else {
        decoder.describe_with_rope(model, &both)?;
    }
    if config.get("final_logit_softcapping").is_some() {
        model.set("final_logit_softcapping", config.number("final_logit_softcapping", None)?);
    }
    if config.flag("use_bidirectional_attention", false)? {
        model.set("attention.causal", false);
    }
    gemma_attention(model, 6, 62)
}

/// GGUF has no key for Gemma's scale of the queries. Readers take it from the length of a head,
/// except in the 27B model, which they know by its number of layers.
fn gemma_attention(model: &mut Model, period: usize, layers_of_27b: usize) -> Result<()> {
    let config = model.config;
    let assumed = if model.size("block_count") == layers_of_27b {
        model.size("embedding_length") / model.size("attention.head_count")
    } else {
        model.size("attention.key_length")
    };
    let scalar = config.number("query_pre_attn_scalar", Some(256.0))?;
    if scalar != assumed as f32 {
        return Err(config.unsupported("query_pre_attn_scalar", scalar, assumed));
    }
    let window = config.size("sliding_window", Some(4096))?;
    model.set_size("attention.sliding_window", window);
    config.assume("sliding_window_size", window)?;
    config.assume("hidden_act", GEMMA.activation.1)?;
    if let Some(slides) = sliding_layers(model, period)? {
        model.set("attention.sliding_window_pattern", slides);
    }
    Ok(())
}
