//! The architectures that can be converted. Each is a function that reads the settings it
//! knows, and lists the keys and tensors of its GGUF form.

mod bert;
mod decoder;
mod gemma4;
mod gpt2;
mod llama_family;
mod modern_bert;
mod nomic_bert;
mod qwen35;

use super::config::Config;
use super::model::Model;
use super::nested;
use crate::Result;
use crate::files::Safetensors;

pub(super) struct Architecture {
    /// Its name in `config.json`.
    model_type: &'static str,
    /// Its name in GGUF.
    name: &'static str,
    /// What may come before the names of its tensors.
    body_prefix: &'static str,
    describe: fn(&mut Model) -> Result<()>,
}

const fn row(
    model_type: &'static str,
    name: &'static str,
    body_prefix: &'static str,
    describe: fn(&mut Model) -> Result<()>,
) -> Architecture {
    Architecture { model_type, name, body_prefix, describe }
}

const ARCHITECTURES: &[Architecture] = &[
    row("bert", "bert", "bert.", bert::describe),
    row("gemma2", "gemma2", "model.", llama_family::gemma2),
    row("gemma3_text", "gemma3", "model.", llama_family::gemma3),
    row("gemma4_text", "gemma4", "model.", gemma4::describe),
    row("gpt2", "gpt2", "transformer.", gpt2::describe),
    row("granite", "granite", "model.", llama_family::granite),
    row("granitemoe", "granitemoe", "model.", llama_family::granite_moe),
    row("llama", "llama", "model.", llama_family::llama),
    row("mistral", "llama", "model.", llama_family::mistral),
    row("mixtral", "llama", "model.", llama_family::mixtral),
    row("modernbert", "modern-bert", "model.", modern_bert::describe),
    row("nomic_bert", "nomic-bert", "bert.", nomic_bert::dense),
    row("phi3", "phi3", "model.", llama_family::phi3),
    row("qwen2", "qwen2", "model.", llama_family::qwen2),
    row("qwen3", "qwen3", "model.", llama_family::qwen3),
    row("qwen3_5_moe_text", "qwen35moe", "model.", qwen35::sparse),
    row("qwen3_5_text", "qwen35", "model.", qwen35::dense),
    row("qwen3_moe", "qwen3moe", "model.", llama_family::qwen3_moe),
    row("qwen3_next", "qwen3next", "model.", qwen35::next),
    row("qwen3_vl_moe_text", "qwen3vlmoe", "model.", llama_family::qwen3_vl_moe),
    row("qwen3_vl_text", "qwen3vl", "model.", llama_family::qwen3_vl),
    row("xlm-roberta", "bert", "roberta.", bert::xlm_roberta),
];

/// Gemma 3, where tokens see those after them.
const GEMMA_EMBEDDING: Architecture =
    row("gemma3_text", "gemma-embedding", "model.", llama_family::gemma3);

const NOMIC_BERT_MOE: Architecture =
    row("nomic_bert", "nomic-bert-moe", "bert.", nomic_bert::sparse);

pub(super) fn find(config: &Config) -> Result<&'static Architecture> {
    if config.get("quantization_config").is_some() {
        let complaint = "says that the weights are already quantized; convert the original ones";
        return Err(config.error("quantization_config", complaint));
    }
    let model_type: String = config.required("model_type")?;
    if model_type == GEMMA_EMBEDDING.model_type
        && config.flag("use_bidirectional_attention", false)?
    {
        return Ok(&GEMMA_EMBEDDING);
    }
    if model_type == NOMIC_BERT_MOE.model_type
        && config.optional::<usize>(nomic_bert::EXPERT_PERIOD)? > Some(0)
    {
        return Ok(&NOMIC_BERT_MOE);
    }
    ARCHITECTURES.iter().find(|known| known.model_type == model_type).ok_or_else(|| {
        let known: Vec<_> = ARCHITECTURES.iter().map(|known| known.model_type).collect();
        config.unsupported("model_type", format!("{model_type:?}"), known.join(", "))
    })
}

impl Architecture {
    /// Without `weights`, only the settings are checked. A model that `pools` is for embeddings.
    pub(super) fn describe<'a>(
        &self,
        config: &'a Config,
        weights: Option<&'a Safetensors>,
        pools: bool,
    ) -> Result<Model<'a>> {
        let mut model = Model::new(self.name, self.body_prefix, config, weights);
        model.pools = pools;
        (self.describe)(&mut model)?;
        model.leave_out_if(|name| config.is_section() && nested::is_of_a_tower(name));
        model.check_all_used()?;
        Ok(model)
    }
}
