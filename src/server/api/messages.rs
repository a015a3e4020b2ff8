//! Anthropic's `/v1/messages` and `/v1/messages/count_tokens`.

use std::mem::{Discriminant, discriminant};

use serde_json::{Value as Json, json};

use crate::server::answer::{Answer, Finish, Update};
use crate::server::error::{ApiError, ApiResult};
use crate::server::fields::Fields;
use crate::server::job::{Conversation, Job, read_format, read_function};
use crate::server::options::ServedModel;
use crate::server::reply::{Events, Reply, Task, new_id};
use crate::tokenizer::{Message, Part, ToolCall};

pub fn read(model: &ServedModel, mut fields: Fields) -> ApiResult<Task> {
    let mut job = Job::read(model, &mut fields)?;
    job.read_max_tokens(&mut fields, "max_tokens")?;
    job.read_stop(&mut fields, "stop_sequences")?;
    let conversation;
    (conversation, job.max_reasoning_tokens) = read_conversation(model, &mut fields)?;
    if conversation.messages.last().is_some_and(|last| last.role == "assistant") {
        let complaint = "ends with the assistant's turn, and continuing one is not supported";
        return Err(fields.error("messages", complaint));
    }
    fields.finish()?;
    job.ask(model, conversation)?;
    let reply =
        MessageReply { id: new_id("msg_"), model: model.name.clone(), index: 0, open: None };
    Ok(Task::Generate(Box::new(job), Box::new(reply)))
}

pub fn count_tokens(model: &ServedModel, mut fields: Fields) -> ApiResult<Task> {
    fields.skip(&["model"]);
    let (conversation, _) = read_conversation(model, &mut fields)?;
    fields.finish()?;
    Ok(Task::Done(json!({"input_tokens": conversation.encode(model)?.len()})))
}

/// The conversation, and the budget for thinking.
fn read_conversation(
    model: &ServedModel,
    fields: &mut Fields,
) -> ApiResult<(Conversation, Option<usize>)> {
    fields.skip(&["cache_control"]);
    let mut conversation = Conversation::read(model, fields)?;
    let system = fields.text("system")?;
    if !system.is_empty() {
        conversation.push(Message::system(system));
    }
    for message in fields.objects("messages")? {
        read_message(message, &mut conversation)?;
    }

    let tools = fields.objects("tools")?.into_iter().map(|mut tool| {
        tool.only("type", "custom")?;
        read_function(tool, "input_schema")
    });
    let mut choice = fields.object("tool_choice")?;
    conversation.offer(tools.collect::<ApiResult<_>>()?, &mut choice, "type")?;
    conversation.allows_parallel_calls = !choice.or_default::<bool>("disable_parallel_tool_use")?;
    choice.finish()?;

    let mut output = fields.object("output_config")?;
    read_format(&mut output, "format")?;
    conversation.read_effort(&mut output, "effort")?;
    output.finish()?;

    let mut thinking = fields.object("thinking")?;
    match thinking.optional::<String>("type")?.as_deref() {
        Some("enabled" | "adaptive") => conversation.change(|options| options.thinking(true)),
        Some("disabled") => conversation.change(|options| options.thinking(false)),
        Some(_) => return Err(thinking.error("type", "is not enabled, adaptive or disabled")),
        None => {}
    }
    thinking.only("display", "summarized")?;
    let budget = thinking.optional("budget_tokens")?;
    thinking.finish()?;
    Ok((conversation, budget))
}

/// The results of tools are blocks of a user's message here, and messages of their own in templates.
fn read_message(mut fields: Fields, conversation: &mut Conversation) -> ApiResult<()> {
    let mut message = Message::new(fields.required::<String>("role")?, "");
    if !["user", "assistant", "system"].contains(&message.role.as_str()) {
        return Err(fields.error("role", "is not user, assistant or system"));
    }
    let (mut texts, mut has_results) = (Vec::new(), false);
    if !fields.peek("content").is_array() {
        texts.push(fields.required("content")?);
    }
    for mut block in fields.objects("content")? {
        match block.peek("type").as_str() {
            Some("thinking") => message.reasoning += &block.required::<String>("thinking")?,
            // Only Anthropic can read these.
            Some("redacted_thinking") => {}
            Some("tool_use") => message.tool_calls.push(ToolCall::new(
                block.required::<String>("id")?,
                block.required::<String>("name")?,
                block.required("input")?,
            )),
            Some("tool_result") => {
                let lead = if block.or_default("is_error")? { "Error: " } else { "" };
                let content = format!("{lead}{}", block.text("content")?);
                conversation.push_result(&block.required::<String>("tool_use_id")?, content)?;
                has_results = true;
            }
            _ => texts.push(block.text_part()?),
        }
    }
    if !has_results || !texts.is_empty() {
        message.content = texts.join("\n");
        conversation.push(message);
    }
    Ok(())
}

struct MessageReply {
    id: String,
    model: String,
    /// The number of the block that is being streamed, and its kind if it has begun.
    index: usize,
    open: Option<Discriminant<Part>>,
}

impl MessageReply {
    fn message(&self, content: Vec<Json>, finish: Option<&Finish>, answer: &Answer) -> Json {
        let mut message = ending(finish);
        message["id"] = self.id.as_str().into();
        message["type"] = "message".into();
        message["role"] = "assistant".into();
        message["model"] = self.model.as_str().into();
        message["content"] = content.into();
        message["usage"] = usage(answer);
        message
    }

    fn close_block(&mut self, events: &mut Events) {
        if self.open.take().is_some() {
            events.typed(json!({"type": "content_block_stop", "index": self.index}));
            self.index += 1;
        }
    }
}

impl Reply for MessageReply {
    fn whole(&mut self, answer: &Answer) -> Json {
        let choice = &answer.choices[0];
        self.message(choice.parts.iter().map(block).collect(), choice.finish.as_ref(), answer)
    }

    fn stream(&mut self, update: &Update, answer: &Answer, events: &mut Events) {
        if update.starts {
            let message = self.message(Vec::new(), None, answer);
            events.typed(json!({"type": "message_start", "message": message}));
        }
        for part in &update.parts {
            let (empty, delta) = match part {
                Part::Content(text) => {
                    (Part::Content(String::new()), json!({"type": "text_delta", "text": text}))
                }
                Part::Reasoning(text) => (
                    Part::Reasoning(String::new()),
                    json!({"type": "thinking_delta", "thinking": text}),
                ),
                Part::ToolCall(call) => (
                    Part::ToolCall(ToolCall::new(&call.id, &call.name, json!({}))),
                    json!({"type": "input_json_delta", "partial_json": call.arguments.to_string()}),
                ),
            };
            if self.open != Some(discriminant(part)) || matches!(part, Part::ToolCall(_)) {
                self.close_block(events);
                self.open = Some(discriminant(part));
                events.typed(json!({
                    "type": "content_block_start", "index": self.index, "content_block": block(&empty),
                }));
            }
            events
                .typed(json!({"type": "content_block_delta", "index": self.index, "delta": delta}));
        }
        if update.finish.is_some() {
            self.close_block(events);
            let delta = ending(update.finish.as_ref());
            events.typed(json!({"type": "message_delta", "delta": delta, "usage": usage(answer)}));
            events.typed(json!({"type": "message_stop"}));
        }
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.typed(error.in_anthropic_shape());
    }
}

fn block(part: &Part) -> Json {
    match part {
        Part::Content(text) => json!({"type": "text", "text": text}),
        Part::Reasoning(text) => json!({"type": "thinking", "thinking": text, "signature": ""}),
        Part::ToolCall(call) => {
            json!({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
        }
    }
}

fn ending(finish: Option<&Finish>) -> Json {
    let reason = finish.map(|finish| match finish {
        Finish::EndOfTurn => "end_turn",
        Finish::ToolCalls => "tool_use",
        Finish::Stop(_) => "stop_sequence",
        Finish::MaxTokens => "max_tokens",
        Finish::ContextFull => "model_context_window_exceeded",
    });
    let sequence = if let Some(Finish::Stop(text)) = finish { Some(text) } else { None };
    json!({"stop_reason": reason, "stop_sequence": sequence})
}

/// Unlike OpenAI's, this API does not count cached tokens as input.
fn usage(answer: &Answer) -> Json {
    json!({
        "input_tokens": answer.prompt_tokens - answer.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": answer.cached_tokens,
        "output_tokens": answer.output_tokens(),
    })
}
