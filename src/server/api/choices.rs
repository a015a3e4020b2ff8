//! What OpenAI's two kinds of completion share: the object around their choices.

use serde_json::{Value as Json, json};

use crate::server::answer::{Answer, Finish};
use crate::server::error::ApiResult;
use crate::server::fields::Fields;
use crate::server::job::{Job, MAX_CHOICES};
use crate::server::options::ServedModel;
use crate::server::reply::{Events, new_id, unix_time};

pub struct Envelope {
    head: Json,
    streams_usage: bool,
}

impl Envelope {
    /// Reads the parameters that both kinds have.
    pub fn read(
        model: &ServedModel,
        fields: &mut Fields,
        job: &mut Job,
        id_prefix: &str,
        object: &str,
    ) -> ApiResult<Self> {
        job.n = fields.within("n", 1..=MAX_CHOICES)?.unwrap_or(1);
        job.read_max_tokens(fields, "max_tokens")?;
        job.read_stop(fields, "stop")?;
        let streams_usage = fields.object("stream_options")?.or_default("include_usage")?;
        let head = json!({
            "id": new_id(id_prefix), "object": object, "created": unix_time(), "model": model.name,
        });
        Ok(Self { head, streams_usage })
    }

    pub fn whole(&self, choices: Vec<Json>, answer: &Answer) -> Json {
        let mut whole = self.head.clone();
        whole["choices"] = choices.into();
        whole["usage"] = json!({
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.output_tokens(),
            "total_tokens": answer.prompt_tokens + answer.output_tokens(),
            "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens()},
        });
        whole
    }

    /// Sends a piece of a choice, and ends the stream after the last.
    pub fn stream(&self, choice: Json, answer: &Answer, events: &mut Events) {
        let mut chunk = self.head.clone();
        chunk["choices"] = vec![choice].into();
        if self.streams_usage {
            chunk["usage"] = Json::Null;
        }
        events.data(chunk);
        if answer.is_finished() {
            if self.streams_usage {
                events.data(self.whole(Vec::new(), answer));
            }
            events.data("[DONE]");
        }
    }
}

pub fn finish_reason(finish: Option<&Finish>) -> Option<&'static str> {
    finish.map(|finish| match finish {
        Finish::EndOfTurn | Finish::Stop(_) => "stop",
        Finish::ToolCalls => "tool_calls",
        Finish::MaxTokens | Finish::ContextFull => "length",
    })
}

/// JSON has no infinity, and OpenAI's API writes -9999 for an impossible token.
pub fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}
