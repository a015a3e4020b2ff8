//! `/v1/rerank`, as Jina, Cohere and llama-server have it.

use serde_json::{Value as Json, json};

use crate::llm::Request;
use crate::server::error::{ApiError, ApiResult};
use crate::server::fields::Fields;
use crate::server::options::ServedModel;
use crate::server::reply::{Task, new_id};

const MAX_DOCUMENTS: usize = 2048;
const DOCUMENTS: &str = "documents";

pub fn read(model: &ServedModel, mut fields: Fields) -> ApiResult<Task> {
    model.engine.model().check_ranks()?;
    fields.skip(&["model", "user"]);
    fields.only("rank_fields", json!(["text"]))?;
    let query = model.tokenizer.query(&fields.required::<String>("query")?)?;
    let documents = read_documents(&mut fields)?;
    let top_n = fields.within("top_n", 1..=u32::MAX as usize)?.unwrap_or(usize::MAX);
    let returns_documents: bool = fields.or_default("return_documents")?;
    let gives_raw_scores: bool = fields.or_default("raw_scores")?;
    let most = fields.within("max_tokens_per_doc", 1..=u32::MAX as usize)?;
    let truncates = fields.optional("truncation")?.unwrap_or(most.is_some());
    fields.finish()?;

    let context = model.engine.context();
    let too_long = |tokens| ApiError::from(crate::Error::ContextFull { tokens, context });
    let room = context.saturating_sub(query.tokens());
    if room == 0 {
        return Err(too_long(query.tokens() + 1).at("query"));
    }
    let most = most.unwrap_or(usize::MAX).min(if truncates { room } else { usize::MAX });
    let pairs = Vec::from_iter(documents.iter().map(|text| query.truncated_pair(text, most)));
    if let Some(index) = pairs.iter().position(|pair| pair.len() > context) {
        let mut error = too_long(pairs[index].len()).at(&format!("{DOCUMENTS}[{index}]"));
        error.message += "; `truncation` would cut it";
        return Err(error);
    }

    let (name, tokens) = (model.name.clone(), pairs.iter().map(Vec::len).sum::<usize>());
    let write = move |scores: Vec<Vec<f32>>| {
        let mut ranked = Vec::from_iter(scores.concat().into_iter().map(f64::from).enumerate());
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let results = ranked.into_iter().take(top_n).map(|(index, logit)| {
            let score = if gives_raw_scores { logit } else { 1.0 / (1.0 + (-logit).exp()) };
            let mut result = json!({"index": index, "relevance_score": score});
            if returns_documents {
                result["document"] = json!({"text": documents[index]});
            }
            result
        });
        Ok(json!({
            "id": new_id("rerank-"),
            "object": "list",
            "model": name,
            "results": results.collect::<Json>(),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }))
    };
    Ok(Task::Pool(DOCUMENTS, pairs.into_iter().map(Request::rank).collect(), Box::new(write)))
}

/// Each is a string, or an object with a `text`.
fn read_documents(fields: &mut Fields) -> ApiResult<Vec<String>> {
    let documents: Vec<Json> = fields.required(DOCUMENTS)?;
    if documents.len() > MAX_DOCUMENTS {
        return Err(fields.error(DOCUMENTS, format!("may have {MAX_DOCUMENTS} texts")));
    }
    let text = |(index, document): (usize, &Json)| {
        let text = document.as_str().or(document["text"].as_str()).map(str::to_owned);
        let key = format!("{DOCUMENTS}[{index}]");
        text.ok_or_else(|| fields.error(&key, "is neither a string nor an object with a `text`"))
    };
    documents.iter().enumerate().map(text).collect()
}
