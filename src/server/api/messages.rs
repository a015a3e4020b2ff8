//! Anthropic's `/v1/messages` and `/v1/messages/count_tokens`.

use std::mem::{Discriminant, discriminant};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value as Json, json};

use crate::llm::ToolChoice;
use crate::server::answer::{Answer, Finish, Update};
use crate::server::content;
use crate::server::conversation::{Conversation, read_format, read_function};
use crate::server::error::{ApiError, ApiResult};
use crate::server::fields::Fields;
use crate::server::job::Job;
use crate::server::options::ServedModel;
use crate::server::reply::{Events, Reply, Task, new_id};
use crate::tokenizer::{Message, Part, ToolCall};

/// Starts each signature. Thinking that is not displayed follows in base64, to come back in it.
const SIGNATURE: &str = "vkgraph:";
/// Claude Code starts its system prompt with this line for Anthropic's servers. The line changes
/// between requests, so no prefix would be found in the cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

pub fn read(model: &ServedModel, mut fields: Fields) -> ApiResult<Task> {
    let mut job = Job::read(model, &mut fields)?;
    job.read_max_tokens(&mut fields, "max_tokens")?;
    job.read_stop(&mut fields, "stop_sequences")?;
    let (conversation, hides_thinking) = read_conversation(model, &mut fields, job.max_tokens)?;
    fields.finish()?;
    job.ask(model, conversation)?;
    let (id, name) = (new_id("msg_"), model.name.clone());
    let reply = MessageReply { id, model: name, hides_thinking, index: 0, open: None };
    Ok(Task::Generate(Box::new(job), Box::new(reply)))
}

pub fn count_tokens(model: &ServedModel, mut fields: Fields) -> ApiResult<Task> {
    fields.skip(&["model", "metadata"]);
    let (conversation, _) = read_conversation(model, &mut fields, None)?;
    fields.finish()?;
    Ok(Task::Done(json!({"input_tokens": conversation.encode(model)?.tokens.len()})))
}

/// The conversation, and whether the thinking is to be hidden.
fn read_conversation(
    model: &ServedModel,
    fields: &mut Fields,
    max_tokens: Option<usize>,
) -> ApiResult<(Conversation, bool)> {
    fields.skip(&["cache_control", "diagnostics", "inference_geo", "speed"]);
    let mut conversation = Conversation::read(model, fields)?;
    let system = fields.text("system")?;
    let system = match system.strip_prefix(BILLING_HEADER) {
        Some(rest) => rest.split_once('\n').map_or("", |(_, rest)| rest),
        None => &system,
    };
    if !system.is_empty() {
        conversation.push(Message::system(system));
    }
    for message in fields.objects("messages")? {
        read_message(message, &mut conversation)?;
    }
    read_tools(fields, &mut conversation)?;
    read_edits(fields.object("context_management")?, &mut conversation)?;

    conversation.set_format(read_format(fields, "output_format")?);
    let mut output = fields.object("output_config")?;
    conversation.set_format(read_format(&mut output, "format")?);
    conversation.read_effort(model, &mut output, "effort")?;
    output.finish()?;

    let mut thinking = fields.object("thinking")?;
    match thinking.optional::<String>("type")?.as_deref() {
        Some("enabled" | "adaptive") => conversation.change(|options| options.thinking(true)),
        Some("disabled") => conversation.change(|options| options.thinking(false)),
        Some(_) => return Err(thinking.error("type", "is not enabled, adaptive or disabled")),
        None => {}
    }
    let is_hidden = thinking.optional::<String>("display")?.is_some_and(|it| it != "summarized");
    // A constraint slows each step, so a budget that leaves no room for an answer is dropped.
    let leaves_room = |&budget: &usize| max_tokens.is_none_or(|most| budget < most - 1);
    if let Some(budget) = thinking.optional("budget_tokens")?.filter(leaves_room) {
        conversation.change(|options| options.reasoning_budget(budget));
    }
    thinking.skip(&["block_binding"]);
    thinking.finish()?;
    conversation.continue_last_message()?;
    Ok((conversation, is_hidden))
}

fn read_tools(fields: &mut Fields, conversation: &mut Conversation) -> ApiResult<()> {
    let tools = fields.objects("tools")?.into_iter().map(|mut tool| {
        tool.only("type", "custom")?;
        read_function(tool, "input_schema")
    });
    let tools = tools.collect::<ApiResult<_>>()?;
    let mut given = fields.object("tool_choice")?;
    let is_parallel = !given.or_default::<bool>("disable_parallel_tool_use")?;
    let choice = match given.optional::<String>("type")?.as_deref() {
        Some("none") => return given.finish(),
        Some("auto") | None => ToolChoice::Auto,
        Some("any") => ToolChoice::Required,
        Some("tool") => ToolChoice::Function(given.required("name")?),
        Some(_) => return Err(given.error("type", "is not auto, any, tool or none")),
    };
    conversation.offer(tools, choice, is_parallel);
    given.finish()
}

/// Of the edits to the context, only the clearing of earlier thinking is supported.
fn read_edits(mut management: Fields, conversation: &mut Conversation) -> ApiResult<()> {
    for mut edit in management.objects("edits")? {
        edit.only("type", "clear_thinking_20251015")?;
        let keep = edit.peek("keep");
        if keep != "all" && keep["type"] != "all" {
            let turns = edit.object("keep")?.optional::<usize>("value")?.unwrap_or(1);
            conversation.keep_reasoning(turns);
        }
    }
    management.finish()
}

/// The results of tools are blocks of a user's message here, and messages of their own in templates.
fn read_message(mut fields: Fields, conversation: &mut Conversation) -> ApiResult<()> {
    let mut message = Message::new(fields.required::<String>("role")?, "");
    if !["user", "assistant", "system"].contains(&message.role.as_str()) {
        return Err(fields.error("role", "is not user, assistant or system"));
    }
    let (mut has_content, mut has_results) = (false, false);
    if !fields.peek("content").is_array() {
        message.content = fields.required("content")?;
    }
    for mut block in fields.objects("content")? {
        match block.peek("type").as_str() {
            Some("thinking") => {
                message.reasoning += &block.required::<String>("thinking")?;
                let signature: String = block.or_default("signature")?;
                let hidden = signature.strip_prefix(SIGNATURE).unwrap_or_default();
                let hidden = BASE64_STANDARD.decode(hidden).unwrap_or_default();
                message.reasoning += &String::from_utf8_lossy(&hidden);
            }
            // Only Anthropic can read these.
            Some("redacted_thinking") => {}
            Some("tool_use") => message.tool_calls.push(ToolCall::new(
                block.required::<String>("id")?,
                block.required::<String>("name")?,
                block.required("input")?,
            )),
            Some("tool_result") => {
                let lead = if block.or_default("is_error")? { "Error: " } else { "" };
                let mut content = Message::user(lead);
                content.append("", content::read("tool", &mut block, "content")?);
                conversation.push_result(&block.required::<String>("tool_use_id")?, content)?;
                has_results = true;
            }
            _ => {
                content::push_part(&mut message, block)?;
                has_content = true;
            }
        }
    }
    if !has_results || has_content {
        conversation.push(message);
    }
    Ok(())
}

struct MessageReply {
    id: String,
    model: String,
    hides_thinking: bool,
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

    fn block(&self, part: &Part) -> Json {
        match part {
            Part::Content(text) => json!({"type": "text", "text": text}),
            Part::Reasoning(text) => {
                let (shown, hidden) =
                    if self.hides_thinking { ("", &**text) } else { (&**text, "") };
                let signature = format!("{SIGNATURE}{}", BASE64_STANDARD.encode(hidden));
                json!({"type": "thinking", "thinking": shown, "signature": signature})
            }
            Part::ToolCall(call) => {
                json!({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
            }
        }
    }

    fn send_delta(&self, delta: Json, events: &mut Events) {
        events.typed(json!({"type": "content_block_delta", "index": self.index, "delta": delta}));
    }

    /// Each block is one of the answer's parts.
    fn close_block(&mut self, answer: &Answer, events: &mut Events) {
        if self.open.take().is_some() {
            if let part @ Part::Reasoning(_) = &answer.choices[0].parts[self.index] {
                let signature = &self.block(part)["signature"];
                self.send_delta(json!({"type": "signature_delta", "signature": signature}), events);
            }
            events.typed(json!({"type": "content_block_stop", "index": self.index}));
            self.index += 1;
        }
    }
}

impl Reply for MessageReply {
    fn whole(&mut self, answer: &Answer) -> Json {
        let choice = &answer.choices[0];
        let content = choice.parts.iter().map(|part| self.block(part)).collect();
        self.message(content, choice.finish.as_ref(), answer)
    }

    fn stream(&mut self, update: &Update, answer: &Answer, events: &mut Events) {
        if update.starts {
            let message = self.message(Vec::new(), None, answer);
            events.typed(json!({"type": "message_start", "message": message}));
        }
        for part in &update.parts {
            let (empty, delta) = match part {
                Part::Content(text) => (
                    json!({"type": "text", "text": ""}),
                    json!({"type": "text_delta", "text": text}),
                ),
                Part::Reasoning(text) => (
                    json!({"type": "thinking", "thinking": "", "signature": ""}),
                    json!({"type": "thinking_delta", "thinking": text}),
                ),
                Part::ToolCall(call) => (
                    json!({"type": "tool_use", "id": call.id, "name": call.name, "input": {}}),
                    json!({"type": "input_json_delta", "partial_json": call.arguments.to_string()}),
                ),
            };
            if self.open != Some(discriminant(part)) || matches!(part, Part::ToolCall(_)) {
                self.close_block(answer, events);
                self.open = Some(discriminant(part));
                events.typed(json!({
                    "type": "content_block_start", "index": self.index, "content_block": empty,
                }));
            }
            if !(self.hides_thinking && matches!(part, Part::Reasoning(_))) {
                self.send_delta(delta, events);
            }
        }
        if update.finish.is_some() {
            self.close_block(answer, events);
            let delta = ending(update.finish.as_ref());
            events.typed(json!({"type": "message_delta", "delta": delta, "usage": usage(answer)}));
            events.typed(json!({"type": "message_stop"}));
        }
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.typed(error.in_anthropic_shape());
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
