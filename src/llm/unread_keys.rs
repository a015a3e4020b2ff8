//! The keys that an architecture did not read. Most are notes, sizes that the tensors confirm, or
//! defaults that llama.cpp writes into every file it saves. The rest ask for other arithmetic.

use super::blocks::Findings;
use super::settings::{Settings, as_number};
use crate::Result;
use crate::gguf::{FromValue, Value};

/// Keys that change a model's arithmetic, each with the values that do not.
const NEUTRAL: &[(&str, &[f64])] = &[
    ("attention.clamp_kqv", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.output_scale", &[0.0, 1.0]),
    ("attention.rope_pattern", &[1.0]),
    ("attention.shared_kv_layers", &[0.0]),
    ("attention.temperature_scale", &[0.0]),
    ("attention.value_scale", &[0.0, 1.0]),
    // llama.cpp saves Gemma's caps with any architecture.
    ("attn_logit_softcapping", &[0.0, 50.0]),
    ("final_logit_softcapping", &[0.0, 30.0]),
    ("embedding_scale", &[0.0, 1.0]),
    // No function, a softmax before the choice of experts, or one after it.
    ("expert_gating_func", &[0.0, 1.0, 3.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("logit_scale", &[0.0, 1.0]),
    ("num_loops", &[0.0, 1.0]),
    ("residual_scale", &[0.0, 1.0]),
    ("rope.scaling.alpha", &[0.0, 1.0]),
    ("ssm.dt_b_c_rms", &[0.0]),
    ("swiglu_clamp_exp", &[0.0]),
    ("swiglu_clamp_shexp", &[0.0]),
    ("swin_norm", &[0.0]),
    ("use_parallel_residual", &[0.0]),
];

/// Fails on the first unread key that could change the model's results.
pub(super) fn check(settings: &Settings, findings: &Findings, context: usize) -> Result<()> {
    for key in &findings.unread_keys {
        let Some(value) = settings.get(key) else { continue };
        let is_harmless = match (key.as_str(), NEUTRAL.iter().find(|(known, _)| known == key)) {
            (_, Some((_, neutral))) => all(value, |number| neutral.contains(&number)),
            ("attention.sliding_window", _) => all(value, |n| n == 0.0 || n >= context as f64),
            ("hidden_activation", _) => {
                <&str>::from_value(value).is_some_and(|name| is_own_activation(settings, name))
            }
            (key, _) => !(findings.rotates && key.starts_with("rope.")),
        };
        if !is_harmless {
            let complaint = format!("is {value}, which is not supported for this architecture");
            return Err(settings.error(key, complaint));
        }
        tracing::debug!("{}", settings.error(key, "has no effect"));
    }
    Ok(())
}

/// `name` is one of transformers' names.
fn is_own_activation(settings: &Settings, name: &str) -> bool {
    match settings.architecture() {
        "bert" | "nomic-bert-moe" => name == "gelu",
        "gemma-embedding" | "gemma2" | "gemma3" | "gemma4" | "gpt2" => {
            matches!(name, "gelu_pytorch_tanh" | "gelu_new")
        }
        "nemotron_h" | "nemotron_h_moe" => name == "relu2",
        _ => matches!(name, "silu" | "swish"),
    }
}

/// Whether a value is a number that passes, or a list of such numbers.
fn all(value: &Value, passes: impl Fn(f64) -> bool) -> bool {
    let passes = |value: &Value| as_number(value).is_some_and(&passes);
    match value {
        Value::Array(list) => list.iter().all(|element| passes(&element)),
        value => passes(value),
    }
}
