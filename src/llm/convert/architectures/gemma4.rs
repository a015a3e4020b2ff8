//! Gemma 4, whose global layers have heads of their own size.

use std::collections::BTreeMap;

use super::decoder::{Decoder, FeedForward, Sizes};
use super::llama_family::GEMMA;
use crate::Result;
use crate::llm::convert::config::Config;
use crate::llm::convert::model::Model;
use crate::llm::convert::recipe::Change;
use crate::llm::convert::rope;

const DECODER: Decoder = Decoder { norm_change: Change::None, ..GEMMA };

/// What a pair's frequency is divided by if it is not to turn at all.
const STILL: f32 = 1e30;

pub(super) fn describe(model: &mut Model) -> Result<()> {
    let config = model.config;
    let local = DECODER.describe_ends(model)?;
    let layers = model.size("block_count");
    let kinds = config.layer_kinds(layers, "sliding_attention")?;
    // transformers makes the last layer global, whatever the list says.
    let slides = |index: usize| {
        index + 1 < layers
            && kinds.as_ref().map_or(!(index + 1).is_multiple_of(6), |kinds| kinds[index])
    };
    let values_are_keys = config.flag("attention_k_eq_v", false)?;
    let global = global_sizes(config, &local, values_are_keys)?;
    let sharing = config.optional::<usize>("num_kv_shared_layers")?.unwrap_or(0).min(layers);
    let doubles = config.flag("use_double_wide_mlp", false)?;
    let sizes = |index: usize| Sizes {
        inner: local.inner << usize::from(doubles && index + sharing >= layers),
        ..if slides(index) { local } else { global }
    };
    let per_layer = layer_embeddings(model, local.width)?;
    let experts = experts(model)?;
    for index in model.layer_numbers() {
        model.in_layer(index, &format!("layers.{index}"), |model| {
            let (sizes, width) = (sizes(index), local.width);
            DECODER.layer_norms(model, &sizes)?;
            let has_keys = index + sharing < layers;
            attention(model, &sizes, has_keys, slides(index) || !values_are_keys)?;
            FeedForward::Gated { bias: false }.describe(model, &sizes)?;
            experts.map_or(Ok(()), |experts| expert_tensors(model, width, experts))?;
            if per_layer > 0 {
                model.weight("inp_gate", "per_layer_input_gate", &[per_layer, width])?;
                model.weight("proj", "per_layer_projection", &[width, per_layer])?;
                model.weight("post_norm", "post_per_layer_input_norm", &[width])?;
            }
            model.tensor("layer_output_scale.weight", "layer_scalar", &[1], Change::None)
        })?;
    }

    let numbers = model.layer_numbers();
    let listed =
        |size: fn(Sizes) -> usize| Vec::from_iter(numbers.clone().map(|it| size(sizes(it)) as i32));
    model.set("feed_forward_length", listed(|sizes| sizes.inner));
    model.set("attention.head_count_kv", listed(|sizes| sizes.kv_heads));
    model.set("attention.sliding_window_pattern", Vec::from_iter(numbers.map(slides)));
    model.set_size("attention.sliding_window", config.size("sliding_window", Some(512))?);
    model.set_size("attention.shared_kv_layers", sharing);
    for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
        model.set_size(key, global.head_len);
        model.set_size(&format!("{key}_swa"), local.head_len);
    }
    let cap = config
        .get("final_logit_softcapping")
        .map(|_| config.number("final_logit_softcapping", None));
    model.set("final_logit_softcapping", cap.transpose()?.unwrap_or(0.0));
    describe_images(model, per_layer == 0)?;
    describe_rope(model, global.head_len)
}

/// transformers 5 lists these for each global layer. Published checkpoints give them once.
fn global_sizes(config: &Config, local: &Sizes, values_are_keys: bool) -> Result<Sizes> {
    const LISTED: &str = "per_layer_config";
    let mut head_len = config.size("global_head_dim", Some(512))?;
    let own_heads = config.size("num_global_key_value_heads", Some(local.kv_heads))?;
    let mut kv_heads = if values_are_keys { own_heads } else { local.kv_heads };
    if let Some(listed) = config.optional::<BTreeMap<String, serde_json::Value>>(LISTED)? {
        let first = listed.iter().next();
        if listed.values().any(|other| Some(other) != first.map(|(_, first)| first)) {
            return Err(config.error(LISTED, "must be the same for all global layers"));
        }
        let own = config.section(LISTED)?.section(first.map_or("", |(layer, _)| layer))?;
        head_len = own.size("head_dim", Some(local.head_len))?;
        kv_heads = own.size("num_key_value_heads", Some(local.kv_heads))?;
        own.check_all_read()?;
    }
    Ok(Sizes { head_len, kv_heads, ..*local })
}

fn attention(model: &mut Model, sizes: &Sizes, has_keys: bool, has_values: bool) -> Result<()> {
    let &Sizes { width, head_len, .. } = sizes;
    let (queries, keys) = (sizes.heads * head_len, sizes.kv_heads * head_len);
    model.weight("attn_q", "self_attn.q_proj", &[queries, width])?;
    model.weight("attn_q_norm", "self_attn.q_norm", &[head_len])?;
    model.weight("attn_output", "self_attn.o_proj", &[width, queries])?;
    let own: [(_, _, &[usize]); 3] = [
        ("attn_k", "self_attn.k_proj", &[keys, width]),
        ("attn_k_norm", "self_attn.k_norm", &[head_len]),
        ("attn_v", "self_attn.v_proj", &[keys, width]),
    ];
    for (name, source, shape) in own.into_iter().take(2 + usize::from(has_values)) {
        match has_keys {
            true => model.weight(name, source, shape)?,
            // The first checkpoints kept them for layers that share a cache.
            false => model.leave_out_own(&format!("{source}.weight")),
        }
    }
    Ok(())
}

/// The length of each layer's own embedding, or 0.
fn layer_embeddings(model: &mut Model, width: usize) -> Result<usize> {
    const LEN: &str = "hidden_size_per_layer_input";
    const ROWS: &str = "vocab_size_per_layer_input";
    let (config, vocabulary) = (model.config, model.size("vocab_size"));
    let len = if config.optional(LEN)? == Some(0) { 0 } else { config.size(LEN, Some(256))? };
    model.set_size("embedding_length_per_layer_input", len);
    config.get(ROWS);
    if len > 0 {
        config.assume(ROWS, vocabulary)?;
        let all = len * model.size("block_count");
        model.weight("per_layer_token_embd", "embed_tokens_per_layer", &[vocabulary, all])?;
        model.weight("per_layer_model_proj", "per_layer_model_projection", &[all, width])?;
        model.weight("per_layer_proj_norm", "per_layer_projection_norm", &[len])?;
    }
    Ok(len)
}

/// How many experts there are, and the width inside one.
fn experts(model: &mut Model) -> Result<Option<[usize; 2]>> {
    const KEYS: [&str; 3] = ["num_experts", "top_k_experts", "moe_intermediate_size"];
    let config = model.config;
    if !config.flag("enable_moe_block", false)? {
        // These then have no effect.
        for key in KEYS {
            config.get(key);
        }
        return Ok(None);
    }
    let count = model.copy_size("expert_count", KEYS[0])?;
    if model.copy_size("expert_used_count", KEYS[1])? > count {
        return Err(config.error(KEYS[1], "is above num_experts"));
    }
    Ok(Some([count, model.copy_size("expert_feed_forward_length", KEYS[2])?]))
}

fn expert_tensors(model: &mut Model, width: usize, [count, inner]: [usize; 2]) -> Result<()> {
    let tensors: [(_, _, &[usize]); 8] = [
        ("ffn_gate_inp.weight", "router.proj.weight", &[count, width]),
        ("ffn_gate_inp.scale", "router.scale", &[width]),
        ("ffn_gate_up_exps.weight", "experts.gate_up_proj", &[count, 2 * inner, width]),
        ("ffn_down_exps.weight", "experts.down_proj", &[count, width, inner]),
        ("ffn_down_exps.scale", "router.per_expert_scale", &[count]),
        ("pre_ffw_norm_2.weight", "pre_feedforward_layernorm_2.weight", &[width]),
        ("post_ffw_norm_1.weight", "post_feedforward_layernorm_1.weight", &[width]),
        ("post_ffw_norm_2.weight", "post_feedforward_layernorm_2.weight", &[width]),
    ];
    tensors
        .iter()
        .try_for_each(|(name, source, shape)| model.tensor(name, source, shape, Change::None))
}

/// Whether an image's tokens see all of it. The key is needed only where readers would not guess.
fn describe_images(model: &mut Model, usually: bool) -> Result<()> {
    const KEY: &str = "use_bidirectional_attention";
    model.config.assume(KEY, "vision")?;
    if model.config.get(KEY).is_some() != usually {
        model.set("attention.bidirectional_images", !usually);
    }
    Ok(())
}

/// Global layers keep the frequencies of a whole head, but turn only its first pairs.
fn describe_rope(model: &mut Model, head_len: usize) -> Result<()> {
    let both = rope::section(model.config)?;
    let (local, global) = (both.section("sliding_attention")?, both.section("full_attention")?);
    local.assume("rope_type", "default")?;
    model.set("rope.freq_base_swa", local.number("rope_theta", Some(1e4))?);
    model.set("rope.freq_base", global.number("rope_theta", Some(1e6))?);
    let share = if global.optional::<String>("rope_type")?.as_deref() == Some("default") {
        1.0
    } else {
        global.assume("rope_type", "proportional")?;
        let usual = if both.mentions("full_attention") { 1.0 } else { 0.25 };
        global.number("partial_rotary_factor", Some(usual))?
    };
    let turning = (head_len as f32 * share / 2.0) as usize;
    let divisors = (0..head_len / 2).map(|pair| if pair < turning { 1.0 } else { STILL });
    model.values("rope_freqs.weight", &[head_len / 2], divisors.collect());
    [local, global, both].iter().try_for_each(Config::check_all_read)
}
