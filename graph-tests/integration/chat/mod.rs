//! Conversations: their prompts, the parts of their answers, and whole turns of scripted models.

mod answers;
pub mod formats;
mod generation;
mod prompts;
pub mod script;
mod structured;

use std::sync::LazyLock;

use serde_json::{Value as Json, json};

static GOLDEN: LazyLock<Json> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../golden/chat.json")).unwrap());

/// The one tool that the tests offer.
pub fn weather() -> Json {
    let properties = json!({
        "city": {"type": "string"},
        "zip": {"type": ["string", "null"]},
        "days": {"type": "integer"},
        "hot": {"type": "boolean"},
        "more": {"type": "object"},
    });
    let parameters = json!({"type": "object", "properties": properties});
    json!({"type": "function", "function": {"name": "weather", "parameters": parameters}})
}
