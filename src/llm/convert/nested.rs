//! Checkpoints in which the language model is one part, beside towers for images or sound.

use serde_json::{Map, Value, json};

use super::config::Config;
use crate::Result;

/// What comes before the names of the language model's tensors, by the checkpoint's age and family.
pub(super) const BODY_PREFIXES: [&str; 4] =
    ["model.language_model.", "language_model.model.", "language_model.", "model.text_model."];

const OF_VISION: &str =
    "connector embed_vision multi_modal_projector vision_model vision_tower visual";
const OF_SOUND: &str = "audio_tower embed_audio";

/// The `model_type` of each whole whose language model works on its own, as a GGUF file has it.
const WHOLES: &str = "gemma3 gemma4 idefics3 qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe smolvlm";

/// The layers of Qwen3-VL's tower whose results go to the first layers of its language model.
pub(super) const DEEPSTACK: &str = "deepstack_visual_indexes";

/// transformers 4 wrote every default of its base class into a part's settings. The last few are
/// left from SmolVLM's training.
const UNUSED: &str = "add_cross_attention bad_words_ids begin_suppress_tokens \
    chunk_size_feed_forward diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size \
    is_decoder is_encoder_decoder length_penalty max_length min_length no_repeat_ngram_size \
    num_beam_groups num_beams num_return_sequences output_scores pruned_heads remove_invalid_values \
    repetition_penalty return_dict_in_generate temperature tf_legacy_loss tie_encoder_decoder top_k \
    top_p torchscript typical_p use_bfloat16 \
    neftune_noise_alpha perceiver_config pixel_shuffle_factor qk_layer_norms use_resampler";

pub(super) fn is_of_vision(tensor: &str) -> bool {
    is_in(OF_VISION, tensor)
}

pub(super) fn is_of_a_tower(tensor: &str) -> bool {
    is_in(OF_VISION, tensor) || is_in(OF_SOUND, tensor)
}

fn is_in(modules: &str, tensor: &str) -> bool {
    let module = tensor.trim_start_matches("model.").split('.').next();
    modules.split(' ').any(|known| Some(known) == module)
}

/// The settings of the language model, which are those of the whole unless it has parts.
pub(super) fn language_model(whole: Config) -> Result<Config> {
    let model_type: String = whole.required("model_type")?;
    if !WHOLES.split(' ').any(|known| known == model_type) {
        return Ok(whole);
    }
    let mut settings = part(&whole, "text_config")?;
    for key in ["tie_word_embeddings", "eos_token_id", "quantization_config"] {
        settings.extend(whole.get(key).map(|value| (key.to_owned(), value.clone())));
    }
    // The published checkpoints leave out what transformers assumes.
    let defaults = match model_type.as_str() {
        "gemma3" => json!({
            "model_type": "gemma3_text", "vocab_size": 262_208, "max_position_embeddings": 131_072,
            "num_attention_heads": 8, "num_key_value_heads": 4,
        }),
        "idefics3" | "smolvlm" => json!({"model_type": "llama", "num_attention_heads": 32}),
        "qwen3_vl" | "qwen3_vl_moe" => json!({
            "model_type": format!("{model_type}_text"),
            DEEPSTACK: vision_tower(&whole)?.get(DEEPSTACK),
        }),
        _ => json!({}),
    };
    for (key, value) in defaults.as_object().into_iter().flatten() {
        settings.entry(key).or_insert_with(|| value.clone());
    }
    Ok(whole.section_with("text_config", settings))
}

pub(super) fn vision_tower(whole: &Config) -> Result<Config> {
    let mut settings = part(whole, "vision_config")?;
    settings.remove("tie_word_embeddings");
    if whole.required::<String>("model_type")?.starts_with("qwen3_vl") {
        settings.entry(DEEPSTACK).or_insert_with(|| json!([8, 16, 24]));
    }
    Ok(whole.section_with("vision_config", settings))
}

fn part(whole: &Config, key: &str) -> Result<Map<String, Value>> {
    let mut settings: Map<_, _> = whole.required(key)?;
    settings.retain(|key, _| !UNUSED.split_whitespace().any(|unused| unused == key));
    Ok(settings)
}
