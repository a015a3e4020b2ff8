//! The architectures. Each is a function from a step's tokens to its logits.

mod bert;
mod deepseek2;
mod deepseek4;
mod gemma;
mod gemma4;
mod glm4;
mod gpt2;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod llama4;
mod mamba2;
mod modern_bert;
mod muse_glimmer;
mod nemotron_h;
mod olmo2;
mod phi3;
mod qwen35;
mod qwen4exp;

use super::blocks::Scope;
use crate::{Result, Tensor};

#[derive(Debug)]
pub(super) struct Architecture {
    /// The value of `general.architecture`.
    pub name: &'static str,
    pub build: for<'g> fn(Scope<'g>) -> Result<Tensor<'g>>,
    /// Whether there are no logits, and by default every token sees its whole text.
    pub is_encoder: bool,
}

const fn decoder(
    name: &'static str,
    build: for<'g> fn(Scope<'g>) -> Result<Tensor<'g>>,
) -> Architecture {
    Architecture { name, build, is_encoder: false }
}

const fn encoder(
    name: &'static str,
    build: for<'g> fn(Scope<'g>) -> Result<Tensor<'g>>,
) -> Architecture {
    Architecture { name, build, is_encoder: true }
}

pub(super) const ARCHITECTURES: &[Architecture] = &[
    encoder("bert", bert::bert),
    decoder("deepseek2", deepseek2::deepseek2),
    decoder("deepseek4", deepseek4::deepseek4),
    encoder("gemma-embedding", gemma::gemma_embedding),
    decoder("gemma2", gemma::gemma2),
    decoder("gemma3", gemma::gemma3),
    decoder("gemma4", gemma4::gemma4),
    decoder("glm4", glm4::glm4),
    decoder("glm4moe", glm4::glm4_moe),
    decoder("gpt-oss", gpt_oss::gpt_oss),
    decoder("gpt2", gpt2::gpt2),
    decoder("granite", granite::granite),
    decoder("granitehybrid", granite::granite),
    decoder("granitemoe", granite::granite),
    decoder("lfm2", lfm2::lfm2),
    decoder("lfm2moe", lfm2::lfm2),
    decoder("llama", llama::llama),
    decoder("llama4", llama4::llama4),
    decoder("mamba2", mamba2::mamba2),
    decoder("minimax-m2", llama::minimax_m2),
    decoder("mistral3", llama::mistral3),
    decoder("mistral4", deepseek2::deepseek2),
    encoder("modern-bert", modern_bert::modern_bert),
    decoder("muse-glimmer", muse_glimmer::muse_glimmer),
    decoder("nemotron_h", nemotron_h::nemotron_h),
    decoder("nemotron_h_moe", nemotron_h::nemotron_h),
    encoder("nomic-bert", bert::nomic_bert),
    encoder("nomic-bert-moe", bert::nomic_bert_moe),
    decoder("olmo2", olmo2::olmo2),
    decoder("phi3", phi3::phi3),
    decoder("qwen2", llama::qwen2),
    decoder("qwen2moe", llama::qwen2),
    decoder("qwen2vl", llama::qwen2),
    decoder("qwen3", llama::qwen3),
    decoder("qwen35", qwen35::qwen35),
    decoder("qwen35moe", qwen35::qwen35),
    decoder("qwen3moe", llama::qwen3),
    decoder("qwen3next", qwen35::qwen35),
    decoder("qwen3vl", llama::qwen3),
    decoder("qwen3vlmoe", llama::qwen3),
    decoder("qwen4exp", qwen4exp::qwen4exp),
    decoder("smollm3", llama::smollm3),
];
