//! How llama.cpp treats tensors that its seeded models have and no trained model has.
//!
//! Chiefly that is a `scale` beside an `F32` matrix. Beside any other type, a scale is part of the
//! quantization, and always multiplies the product alone.

use crate::DType;
use crate::gguf::Gguf;

/// The starts of the names of the matrices whose scales llama.cpp does not apply.
fn unscaled(architecture: &str) -> &'static [&'static str] {
    match architecture {
        "deepseek2" | "deepseek4" | "gemma2" | "gemma3" | "glm4" | "glm4moe" | "gpt-oss"
        | "gpt2" | "granite" | "granitehybrid" | "granitemoe" | "lfm2" | "lfm2moe" | "llama4"
        | "minimax-m2" | "mistral4" | "olmo2" | "phi3" | "qwen2" | "qwen2moe" | "qwen2vl"
        | "qwen3vl" | "qwen3vlmoe" | "smollm3" => &["ffn_"],
        "muse-glimmer" => &["ffn_", "attn_gate"],
        "qwen3next" => &["attn_qkv", "attn_gate", "ssm_out"],
        _ => &[],
    }
}

/// Whether the tensor has no effect.
pub(super) fn is_surplus(file: &Gguf, architecture: &str, name: &str) -> bool {
    let Some(matrix) = name.strip_suffix(".scale") else {
        let biases = [".attn_q.bias", ".attn_k.bias", ".attn_v.bias"];
        return (architecture, name) == ("qwen2vl", "output.bias")
            || architecture == "qwen4exp" && biases.iter().any(|bias| name.ends_with(bias));
    };
    let in_layer = matrix.splitn(3, '.').nth(2).unwrap_or_default();
    unscaled(architecture).iter().any(|start| in_layer.starts_with(start))
        && file.info(&format!("{matrix}.weight")).is_ok_and(|info| info.dtype == DType::F32)
}

/// Whether the scale of a layer's matrix also multiplies its bias.
pub(super) fn scales_bias(matrix: &str, dtype: DType) -> bool {
    matrix.starts_with("ffn_") && dtype == DType::F32
}
