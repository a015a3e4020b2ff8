//! The architectures. Each is a function from a step's tokens to its logits.

mod bert;
mod gemma;
mod gpt2;
mod gpt_oss;
mod granite;
mod llama;
mod mamba2;
mod phi3;
mod qwen35;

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

pub(super) const ARCHITECTURES: &[Architecture] = &[
    Architecture { name: "bert", build: bert::bert, is_encoder: true },
    decoder("gemma2", gemma::gemma2),
    decoder("gemma3", gemma::gemma3),
    decoder("gpt-oss", gpt_oss::gpt_oss),
    decoder("gpt2", gpt2::gpt2),
    decoder("granite", granite::granite),
    decoder("granitemoe", granite::granite),
    decoder("llama", llama::llama),
    decoder("mamba2", mamba2::mamba2),
    decoder("phi3", phi3::phi3),
    decoder("qwen2", llama::qwen2),
    decoder("qwen3", llama::qwen3),
    decoder("qwen35", qwen35::qwen35),
    decoder("qwen3moe", llama::qwen3),
];
