//! OpenAI's `/v1/responses`. Nothing is stored, so each request brings its whole conversation.

use std::collections::HashMap;

use serde_json::{Value as Json, json};

use crate::server::answer::{Answer, Finish, Update};
use crate::server::content;
use crate::server::conversation::{Conversation, MAX_NAME_BYTES, read_format, read_function};
use crate::server::error::{ApiError, ApiResult, CONTEXT_EXCEEDED};
use crate::server::fields::Fields;
use crate::server::job::Job;
use crate::server::options::ServedModel;
use crate::server::reply::{Events, Reply, Task, new_id, unix_time};
use crate::tokenizer::{Message, Part, ToolCall};

pub fn read(model: &ServedModel, mut fields: Fields) -> ApiResult<Task> {
    let mut head = json!({
        "id": new_id("resp_"), "object": "response", "created_at": unix_time(), "model": model.name,
        "status": "in_progress", "error": null, "incomplete_details": null, "usage": null,
        "store": false, "tool_choice": "auto", "parallel_tool_calls": true,
    });
    let echoed = "instructions max_output_tokens metadata parallel_tool_calls reasoning temperature \
        text tool_choice top_p truncation";
    for key in echoed.split(' ').filter(|key| !fields.peek(key).is_null()) {
        head[key] = fields.peek(key).clone();
    }
    let is_offered = |tool: &&Json| tool["type"] == "function" || tool["type"] == "namespace";
    let tools = fields.peek("tools").as_array().into_iter().flatten();
    head["tools"] = tools.filter(is_offered).cloned().collect();

    let mut job = Job::read(model, &mut fields)?;
    job.read_max_tokens(&mut fields, "max_output_tokens")?;
    // `max_tool_calls` counts only the calls of OpenAI's own tools.
    fields.skip(&["stream_options", "client_metadata", "storage_routing", "max_tool_calls"]);
    fields.only("background", false)?;
    fields.only("top_logprobs", 0)?;
    // All else that can be included belongs to items that are never made here.
    if fields.or_default::<Vec<String>>("include")?.iter().any(|name| name.ends_with("logprobs")) {
        return Err(fields.error("include", "asks for logprobs, which this API does not give"));
    }
    let truncates = fields.optional::<String>("truncation")?.is_some_and(|it| it != "disabled");
    let (conversation, namespaced) = read_conversation(model, &mut fields)?;
    fields.finish()?;
    job.ask(model, conversation)?;
    if truncates && job.prompts[0].len() > model.engine.context() {
        let complaint = "is not supported, and the input is longer than the context";
        let error = ApiError::of_parameter("truncation", complaint);
        return Err(ApiError { code: Some(CONTEXT_EXCEEDED), ..error });
    }
    let reply =
        ResponseReply { head, namespaced, output: Vec::new(), open: None, sequence_number: 0 };
    Ok(Task::Generate(Box::new(job), Box::new(reply)))
}

/// The namespace and the name of each function in a namespace, by the name that the model sees.
type Namespaced = HashMap<String, (String, String)>;

fn qualified(namespace: &str, name: &str) -> String {
    format!("{}__{name}", namespace.trim_end_matches('_'))
}

fn read_conversation(
    model: &ServedModel,
    fields: &mut Fields,
) -> ApiResult<(Conversation, Namespaced)> {
    let mut conversation = Conversation::read(model, fields)?;
    if let Some(instructions) = fields.optional::<String>("instructions")? {
        conversation.push(Message::system(instructions));
    }
    if fields.peek("input").is_string() {
        conversation.push(Message::user(fields.text("input")?));
    }
    let mut listed = fields.objects("tools")?;
    for mut item in fields.objects("input")? {
        match item.peek("type") == "additional_tools" {
            true => listed.extend(item.objects("tools")?),
            false => read_item(item, &mut conversation)?,
        }
    }
    let (tools, namespaced) = read_tools(listed)?;
    conversation.offer_as_openai(tools, fields)?;

    let mut text = fields.object("text")?;
    conversation.set_format(read_format(&mut text, "format")?);
    text.skip(&["verbosity"]);
    text.finish()?;

    let mut reasoning = fields.object("reasoning")?;
    conversation.read_effort(model, &mut reasoning, "effort")?;
    if reasoning.optional::<String>("context")?.is_some_and(|it| it == "current_turn") {
        conversation.keep_reasoning(1);
    }
    reasoning.only("mode", "standard")?;
    // The whole reasoning is sent in place of a summary.
    reasoning.skip(&["summary", "generate_summary"]);
    reasoning.finish()?;
    Ok((conversation, namespaced))
}

/// Takes the functions. Agents also list tools that only OpenAI can run, and work without them.
fn read_tools(listed: Vec<Fields>) -> ApiResult<(Vec<Json>, Namespaced)> {
    let (mut tools, mut namespaced) = (Vec::new(), Namespaced::new());
    let is_function = |tool: &Fields| tool.peek("type") == "function";
    for mut tool in listed {
        if is_function(&tool) {
            tools.push(read_function(tool, "parameters")?);
        } else if tool.peek("type") == "namespace" {
            let namespace: String = tool.required("name")?;
            if namespace.len() > MAX_NAME_BYTES {
                return Err(tool.error("name", format!("is longer than {MAX_NAME_BYTES} bytes")));
            }
            for inner in tool.objects("tools")?.into_iter().filter(is_function) {
                let name = inner.peek("name").as_str().unwrap_or_default().to_owned();
                let mut inner = read_function(inner, "parameters")?;
                inner["function"]["name"] = qualified(&namespace, &name).into();
                namespaced.insert(qualified(&namespace, &name), (namespace.clone(), name));
                tools.push(inner);
            }
        }
    }
    Ok((tools, namespaced))
}

fn read_item(mut item: Fields, conversation: &mut Conversation) -> ApiResult<()> {
    let append = |text: &mut String, more: String| {
        text.extend([if text.is_empty() || more.is_empty() { "" } else { "\n" }, &more]);
    };
    match item.optional::<String>("type")?.as_deref().unwrap_or("message") {
        "message" => match item.required::<String>("role")?.as_str() {
            "assistant" => {
                append(&mut conversation.assistant_turn().content, item.text("content")?)
            }
            role @ ("user" | "system" | "developer") => {
                conversation.push(content::read(role, &mut item, "content")?);
            }
            _ => return Err(item.error("role", "is not user, assistant, system or developer")),
        },
        "reasoning" => append(&mut conversation.assistant_turn().reasoning, item.text("content")?),
        "function_call" => {
            let mut name: String = item.required("name")?;
            if let Some(namespace) = item.optional::<String>("namespace")? {
                name = qualified(&namespace, &name);
            }
            let id: String = item.required("call_id")?;
            conversation.push_call(ToolCall::new(id, name, item.required("arguments")?));
        }
        "function_call_output" => {
            let output = content::read("tool", &mut item, "output")?;
            conversation.push_result(&item.required::<String>("call_id")?, output)?;
        }
        kind => return Err(item.error("type", format!("is {kind:?}, which is not supported"))),
    }
    Ok(())
}

struct ResponseReply {
    head: Json,
    namespaced: Namespaced,
    /// The items that are done.
    output: Vec<Json>,
    open: Option<TextItem>,
    sequence_number: usize,
}

/// A message or the reasoning, while it is streamed.
struct TextItem {
    id: String,
    is_reasoning: bool,
    text: String,
}

impl TextItem {
    fn part(&self) -> Json {
        match self.is_reasoning {
            true => json!({"type": "reasoning_text", "text": self.text}),
            false => json!({"type": "output_text", "text": self.text, "annotations": []}),
        }
    }

    fn item(&self, status: &str, content: &[Json]) -> Json {
        let mut item = match self.is_reasoning {
            true => json!({"type": "reasoning", "summary": []}),
            false => json!({"type": "message", "role": "assistant"}),
        };
        (item["id"], item["status"], item["content"]) =
            (self.id.as_str().into(), status.into(), content.into());
        item
    }

    fn event_name(&self, stage: &str) -> String {
        format!("{}_text.{stage}", if self.is_reasoning { "reasoning" } else { "output" })
    }

    fn event(&self, key: &str, value: impl Into<Json>) -> Json {
        let mut event = json!({"item_id": self.id, "content_index": 0, key: value.into()});
        if !self.is_reasoning && key != "part" {
            event["logprobs"] = json!([]);
        }
        event
    }
}

impl ResponseReply {
    fn send(&mut self, name: &str, mut event: Json, events: &mut Events) {
        event["type"] = format!("response.{name}").into();
        event["sequence_number"] = self.sequence_number.into();
        if event["response"].is_null() {
            event["output_index"] = self.output.len().into();
        }
        self.sequence_number += 1;
        events.typed(event);
    }

    fn response(&self) -> Json {
        let mut response = self.head.clone();
        response["output"] = self.output.clone().into();
        response
    }

    /// Clients expect these events first, even before a failure.
    fn begin(&mut self, events: &mut Events) {
        if self.sequence_number == 0 {
            for name in ["created", "in_progress"] {
                self.send(name, json!({"response": self.response()}), events);
            }
        }
    }

    fn push(&mut self, part: &Part, events: &mut Events) {
        let (delta, is_reasoning) = match part {
            Part::Content(text) => (text, false),
            Part::Reasoning(text) => (text, true),
            Part::ToolCall(call) => return self.push_call(call, events),
        };
        let mut item =
            self.open.take_if(|item| item.is_reasoning == is_reasoning).unwrap_or_else(|| {
                self.close("completed", events);
                let id = new_id(if is_reasoning { "rs_" } else { "msg_" });
                let item = TextItem { id, is_reasoning, text: String::new() };
                self.send(
                    "output_item.added",
                    json!({"item": item.item("in_progress", &[])}),
                    events,
                );
                self.send("content_part.added", item.event("part", item.part()), events);
                item
            });
        item.text += delta;
        self.send(&item.event_name("delta"), item.event("delta", delta.as_str()), events);
        self.open = Some(item);
    }

    fn push_call(&mut self, call: &ToolCall, events: &mut Events) {
        self.close("completed", events);
        let (id, arguments) = (new_id("fc_"), call.arguments.to_string());
        let mut head =
            json!({"type": "function_call", "id": id, "call_id": call.id, "name": call.name});
        if let Some((namespace, name)) = self.namespaced.get(&call.name) {
            (head["namespace"], head["name"]) = (namespace.as_str().into(), name.as_str().into());
        }
        let item = |status: &str, arguments: &str| {
            let mut item = head.clone();
            (item["status"], item["arguments"]) = (status.into(), arguments.into());
            item
        };
        self.send("output_item.added", json!({"item": item("in_progress", "")}), events);
        let delta = json!({"item_id": id, "delta": arguments});
        self.send("function_call_arguments.delta", delta, events);
        let done = json!({"item_id": id, "name": head["name"], "arguments": arguments});
        self.send("function_call_arguments.done", done, events);
        self.add(item("completed", &arguments), events);
    }

    fn close(&mut self, status: &str, events: &mut Events) {
        if let Some(item) = self.open.take() {
            self.send(&item.event_name("done"), item.event("text", item.text.as_str()), events);
            self.send("content_part.done", item.event("part", item.part()), events);
            self.add(item.item(status, &[item.part()]), events);
        }
    }

    fn add(&mut self, item: Json, events: &mut Events) {
        self.send("output_item.done", json!({"item": item}), events);
        self.output.push(item);
    }

    fn finish(&mut self, answer: &Answer, events: &mut Events) {
        let is_cut =
            matches!(answer.choices[0].finish, Some(Finish::MaxTokens | Finish::ContextFull));
        let status = if is_cut { "incomplete" } else { "completed" };
        self.close(status, events);
        self.head["status"] = status.into();
        self.head["completed_at"] = (!is_cut).then(unix_time).into();
        self.head["incomplete_details"] =
            is_cut.then(|| json!({"reason": "max_output_tokens"})).into();
        self.head["usage"] = json!({
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": answer.output_tokens(),
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens()},
            "total_tokens": answer.prompt_tokens + answer.output_tokens(),
        });
        self.send(status, json!({"response": self.response()}), events);
    }
}

impl Reply for ResponseReply {
    fn whole(&mut self, answer: &Answer) -> Json {
        let mut unsent = Events::default();
        answer.choices[0].parts.iter().for_each(|part| self.push(part, &mut unsent));
        self.finish(answer, &mut unsent);
        self.response()
    }

    fn stream(&mut self, update: &Update, answer: &Answer, events: &mut Events) {
        self.begin(events);
        update.parts.iter().for_each(|part| self.push(part, events));
        if update.finish.is_some() {
            self.finish(answer, events);
        }
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        self.begin(events);
        self.head["status"] = "failed".into();
        self.head["error"] = json!({"code": "server_error", "message": error.message});
        self.send("failed", json!({"response": self.response()}), events);
    }
}
