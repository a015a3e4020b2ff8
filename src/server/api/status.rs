//! `/v1/models`, and `/metrics` in the text format of Prometheus.

use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde_json::{Value as Json, json};

use crate::server::error::json_response;
use crate::server::options::ServedModel;

pub fn models(model: &ServedModel) -> Response {
    json_response(&json!({
        "object": "list", "data": [describe(model)],
        "has_more": false, "first_id": model.name, "last_id": model.name,
    }))
}

pub fn model(model: &ServedModel) -> Response {
    json_response(&describe(model))
}

/// It has the fields of both OpenAI and Anthropic, whose clients ask at the same path.
fn describe(model: &ServedModel) -> Json {
    json!({
        "id": model.name, "object": "model", "created": 0, "owned_by": "vkgraph",
        "type": "model", "display_name": model.name, "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active", "max_model_len": model.engine.context(),
        "max_input_tokens": model.engine.context(),
        "input_modalities": if model.images.is_some() { &["text", "image"][..] } else { &["text"] },
    })
}

pub fn metrics(model: &ServedModel) -> Response {
    let stats = model.engine.stats();
    let gauges = [
        ("requests_running", "Requests that are running.", stats.running),
        ("requests_waiting", "Requests that wait, preempted ones included.", stats.waiting),
        ("cache_tokens", "Tokens that the cache can hold.", stats.cache_tokens),
        ("cache_allocated_tokens", "Those of them that have memory.", stats.allocated_cache_tokens),
        ("cache_used_tokens", "Those of them that running requests hold.", stats.used_cache_tokens),
    ];
    let counters = [
        ("requests_total", "Requests that the engine accepted.", stats.requests),
        ("requests_failed_total", "Requests that ended in an error.", stats.failed),
        (
            "requests_cancelled_total",
            "Requests that a client or a stop string ended.",
            stats.cancelled,
        ),
        ("prompt_tokens_total", "Tokens in prompts.", stats.prompt_tokens),
        ("cached_tokens_total", "Those of them that were found in the cache.", stats.cached_tokens),
        ("generated_tokens_total", "Tokens that were generated.", stats.generated_tokens),
        ("drafted_tokens_total", "Drafted tokens that were checked.", stats.drafted_tokens),
        ("accepted_tokens_total", "Those of them that were accepted.", stats.accepted_tokens),
        ("steps_total", "Passes through the model.", stats.steps),
        ("preemptions_total", "Times that a request gave up its pages.", stats.preemptions),
    ];
    let gauges = gauges.map(|(name, help, value)| metric(name, help, "gauge", value as u64));
    let counters = counters.map(|(name, help, value)| metric(name, help, "counter", value));
    let text = gauges.concat() + &counters.concat();
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text).into_response()
}

fn metric(name: &str, help: &str, kind: &str, value: u64) -> String {
    let name = format!("vkgraph_{name}");
    format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{name} {value}\n")
}
