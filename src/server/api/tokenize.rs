//! `/tokenize`, for a text or a conversation.

use serde_json::json;

use super::chat::read_conversation;
use crate::server::error::ApiResult;
use crate::server::fields::Fields;
use crate::server::options::ServedModel;
use crate::server::reply::Task;
use crate::tokenizer::EncodeOptions;

/// The clients of llama.cpp send `content`, and those of vLLM `prompt` or `messages`. The two
/// differ in whether special tokens are added by default.
pub fn read(model: &ServedModel, mut fields: Fields) -> ApiResult<Task> {
    fields.skip(&["model"]);
    let tokens = if fields.peek("messages").is_null() {
        let (text, switch, adds) = match fields.optional::<String>("prompt")? {
            Some(text) => (text, "add_special_tokens", true),
            None => (fields.required("content")?, "add_special", false),
        };
        let options = EncodeOptions::default()
            .add_special(fields.optional(switch)?.unwrap_or(adds))
            .parse_special(fields.optional("parse_special")?.unwrap_or(true));
        model.tokenizer.encode(&text, options)
    } else {
        read_conversation(model, &mut fields)?.encode(model)?.tokens
    };
    fields.finish()?;
    let context = model.engine.context();
    Ok(Task::Done(json!({"count": tokens.len(), "max_model_len": context, "tokens": tokens})))
}
