//! OpenAI's `/v1/chat/completions`.

use serde_json::{Value as Json, json};

use super::choices::{Envelope, finish_reason, finite};
use crate::server::answer::{Answer, Logprobs, Update};
use crate::server::content;
use crate::server::conversation::{Conversation, read_format, read_function};
use crate::server::error::ApiResult;
use crate::server::fields::Fields;
use crate::server::job::{Job, MAX_TOP_LOGPROBS};
use crate::server::options::ServedModel;
use crate::server::reply::{Events, Reply, Task};
use crate::tokenizer::Part;

pub fn read(model: &ServedModel, mut fields: Fields) -> ApiResult<Task> {
    let mut conversation = read_conversation(model, &mut fields)?;
    let mut job = Job::read(model, &mut fields)?;
    let object = if job.is_streamed { "chat.completion.chunk" } else { "chat.completion" };
    let envelope = Envelope::read(model, &mut fields, &mut job, "chatcmpl-", object)?;
    job.read_max_tokens(&mut fields, "max_completion_tokens")?;
    let top = fields.within("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    let has_logprobs: bool = fields.or_default("logprobs")?;
    if top > 0 && !has_logprobs {
        return Err(fields.error("top_logprobs", "needs `logprobs` to be true"));
    }
    job.logprobs = has_logprobs.then_some(top);
    conversation.set_format(read_format(&mut fields, "response_format")?);
    fields.only("modalities", ["text"])?;
    fields.skip(&["prediction", "verbosity"]);
    fields.finish()?;
    job.ask(model, conversation)?;
    Ok(Task::Generate(Box::new(job), Box::new(ChatReply { envelope, has_logprobs })))
}

pub(super) fn read_conversation(
    model: &ServedModel,
    fields: &mut Fields,
) -> ApiResult<Conversation> {
    const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
    let mut conversation = Conversation::read(model, fields)?;
    for mut given in fields.objects("messages")? {
        let role: String = given.required("role")?;
        if !ROLES.contains(&role.as_str()) {
            return Err(given.error("role", format!("is not one of {}", ROLES.join(", "))));
        }
        let mut message = content::read(&role, &mut given, "content")?;
        if message.role == "tool" {
            conversation.push_result(&given.required::<String>("tool_call_id")?, message)?;
            continue;
        }
        let reasoning = given.optional("reasoning_content")?.or(given.optional("reasoning")?);
        message.reasoning = reasoning.unwrap_or_default();
        message.tool_calls = given.or_default("tool_calls")?;
        message.name = given.optional("name")?;
        given.only("function_call", Json::Null)?;
        given.only("audio", Json::Null)?;
        conversation.push(message);
    }

    let tools = fields.objects("tools")?.into_iter().map(|mut tool| {
        tool.only("type", "function")?;
        read_function(tool.object("function")?, "parameters")
    });
    conversation.offer_as_openai(tools.collect::<ApiResult<_>>()?, fields)?;
    conversation.read_effort(model, fields, "reasoning_effort")?;
    if fields.or_default("continue_final_message")? {
        conversation.continue_last_message()?;
        fields.only("add_generation_prompt", false)?;
    }
    fields.only("add_generation_prompt", true)?;
    Ok(conversation)
}

struct ChatReply {
    envelope: Envelope,
    has_logprobs: bool,
}

impl Reply for ChatReply {
    fn whole(&mut self, answer: &Answer) -> Json {
        let choices = answer.choices.iter().enumerate().map(|(index, choice)| {
            let mut message = message(&choice.parts, None);
            (message["role"], message["refusal"]) = ("assistant".into(), Json::Null);
            if message["content"].is_null() {
                message["content"] = choice.calls().next().is_none().then_some("").into();
            }
            json!({
                "index": index,
                "message": message,
                "logprobs": self.has_logprobs.then(|| logprobs(&choice.logprobs)),
                "finish_reason": finish_reason(choice.finish.as_ref()),
            })
        });
        self.envelope.whole(choices.collect(), answer)
    }

    fn stream(&mut self, update: &Update, answer: &Answer, events: &mut Events) {
        let Update { choice, starts, parts, finish, .. } = update;
        if !starts && parts.is_empty() && update.logprobs.is_none() && finish.is_none() {
            return;
        }
        let new_calls = parts.iter().filter(|part| matches!(part, Part::ToolCall(_))).count();
        let mut delta = message(parts, Some(answer.choices[*choice].calls().count() - new_calls));
        if *starts {
            delta["role"] = "assistant".into();
        }
        let choice = json!({
            "index": choice,
            "delta": delta,
            "logprobs": update.logprobs.is_some().then(|| logprobs(update.logprobs.as_slice())),
            "finish_reason": finish_reason(finish.as_ref()),
        });
        self.envelope.stream(choice, answer, events);
    }
}

/// The fields that these parts fill. In a stream, calls are numbered from `first_call`.
fn message(parts: &[Part], first_call: Option<usize>) -> Json {
    let (mut content, mut reasoning, mut calls) = (String::new(), String::new(), Vec::new());
    for part in parts {
        match part {
            Part::Content(text) => content += text,
            Part::Reasoning(text) => reasoning += text,
            Part::ToolCall(call) => {
                let function = json!({"name": call.name, "arguments": call.arguments.to_string()});
                let mut call = json!({"id": call.id, "type": "function", "function": function});
                if let Some(first) = first_call {
                    call["index"] = (first + calls.len()).into();
                }
                calls.push(call);
            }
        }
    }
    let fields = [
        (!content.is_empty()).then(|| ("content", Json::from(content))),
        (!reasoning.is_empty()).then(|| ("reasoning_content", reasoning.into())),
        (!calls.is_empty()).then(|| ("tool_calls", calls.into())),
    ];
    fields.into_iter().flatten().collect()
}

fn logprobs(tokens: &[Logprobs]) -> Json {
    let entry = |(bytes, logprob): &(Vec<u8>, f32)| {
        let token = String::from_utf8_lossy(bytes);
        json!({"token": token, "logprob": finite(*logprob), "bytes": bytes})
    };
    let content = tokens.iter().map(|token| {
        let mut chosen = entry(&token.chosen);
        chosen["top_logprobs"] = token.top.iter().map(entry).collect();
        chosen
    });
    json!({"content": content.collect::<Json>(), "refusal": null})
}
