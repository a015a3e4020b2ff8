//! The heads of rerankers.

use std::collections::BTreeMap;

use super::config::Config;
use super::model::Model;
use super::recipe::Change;
use crate::Result;
use crate::gguf::Strings;

/// The value of `pooling_type`.
const RANK: u32 = 4;

/// The prompt on Qwen3-Reranker's model card, with its default instruction.
const QWEN3_TEMPLATE: &str = "<|im_start|>system\nJudge whether the Document meets the \
    requirements based on the Query and the Instruct provided. Note that the answer can only be \
    \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web search query, retrieve \
    relevant passages that answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n\
    <|im_start|>assistant\n<think>\n\n</think>\n\n";

pub(super) fn has_classifier(config: &Config) -> Result<bool> {
    let classes: Vec<String> = config.optional("architectures")?.unwrap_or_default();
    Ok(classes.iter().any(|class| class.ends_with("ForSequenceClassification")))
}

/// Adds the last layer of a cross-encoder.
pub(super) fn classifier(model: &mut Model, source: &str) -> Result<()> {
    let config = model.config;
    let names: BTreeMap<usize, String> = config.optional("id2label")?.unwrap_or_default();
    let count = if names.is_empty() { config.size("num_labels", Some(2))? } else { names.len() };
    config.assume("num_labels", count)?;
    if count > 2 {
        let found = format!("{count} labels");
        return Err(config.unsupported("id2label", found, "a reranker, with 1 or 2,"));
    }
    let label = |id| names.get(&id).cloned().unwrap_or_else(|| format!("LABEL_{id}"));
    let labels = Vec::from_iter((0..count).map(label));
    model.set("pooling_type", RANK);
    model.set("classifier.output_labels", Strings::from_iter(&labels));
    let shape = [labels.len(), model.size("embedding_length")];
    model.module("cls.output", source, &shape, Change::None, true)
}

/// Nothing but its name tells a Qwen3-Reranker from a model that chats.
pub(super) fn is_qwen3_reranker(config: &Config, name: &str) -> bool {
    config.get("model_type").is_some_and(|kind| kind == "qwen3")
        && name.to_lowercase().contains("qwen3-reranker")
}

/// Its head is the output matrix's rows for "yes" and "no". The tokenizer must be described.
pub(super) fn qwen3_reranker(model: &mut Model) -> Result<()> {
    const LABELS: [&str; 2] = ["yes", "no"];
    let tokens: &Strings = model.metadata.required("tokenizer.ggml.tokens")?;
    let source = if model.has("lm_head.weight") { "lm_head.weight" } else { "embed_tokens.weight" };
    let mut values = Vec::new();
    for label in LABELS {
        let lack = format!("is a reranker's, but no token is {label:?}");
        let id = tokens.iter().position(|token| token == label);
        values
            .extend(model.row(source, id.ok_or_else(|| model.config.error("model_type", lack))?)?);
    }
    model.values("cls.output.weight", &[LABELS.len(), values.len() / LABELS.len()], values);
    model.set("pooling_type", RANK);
    model.set("classifier.output_labels", Strings::from_iter(LABELS));
    model.metadata.insert("tokenizer.chat_template.rerank", QWEN3_TEMPLATE);
    model.metadata.insert("tokenizer.chat_templates", Strings::from_iter(["rerank"]));
    Ok(())
}
