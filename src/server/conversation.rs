//! The messages, tools and formats that the APIs with a conversation have in common.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value as Json, json};

use super::body::{MAX_TEXT_BYTES, too_large};
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::options::ServedModel;
use crate::llm::{OutputFormat, Prompt, ToolChoice};
use crate::tokenizer::{ChatOptions, Message, ToolCall};

/// Names are copied into each result, and namespaces into each of their tools.
pub const MAX_NAME_BYTES: usize = 256;
/// Each may become thousands of tokens before the prompt is compared with the context.
const MAX_IMAGES: usize = 1000;

/// Messages, with what the template is given beside them.
pub struct Conversation {
    messages: Vec<Message>,
    /// The tool of each call's id.
    called: HashMap<String, String>,
    body_len: usize,
    pub options: ChatOptions,
    pub allows_parallel_calls: bool,
}

impl Conversation {
    /// One without messages, which has the request's `chat_template_kwargs`.
    pub fn read(model: &ServedModel, fields: &mut Fields) -> ApiResult<Self> {
        const KEY: &str = "chat_template_kwargs";
        let mut options = model.chat.clone();
        for (name, value) in fields.or_default::<Map<String, Json>>(KEY)? {
            options = match (name.as_str(), value) {
                ("messages" | "tools", _) => return Err(fields.error(KEY, format!("sets {name}"))),
                ("enable_thinking" | "thinking", Json::Bool(thinks)) => options.thinking(thinks),
                (_, value) => options.variable(name, value),
            };
        }
        if let Some(tokens) = fields.optional("thinking_token_budget")? {
            options = options.reasoning_budget(tokens);
        }
        let (messages, called) = Default::default();
        Ok(Self {
            messages,
            called,
            body_len: fields.body_len,
            options,
            allows_parallel_calls: true,
        })
    }

    /// Many templates know no `developer`, and take only one `system` message.
    pub fn push(&mut self, mut message: Message) {
        if message.role == "developer" {
            message.role = "system".into();
        }
        let calls = message.tool_calls.iter();
        self.called.extend(calls.map(|call| (call.id.clone(), call.name.clone())));
        push_joining(&mut self.messages, message, "system");
    }

    /// The last message, which is added unless it is the assistant's.
    pub fn assistant_turn(&mut self) -> &mut Message {
        if self.messages.last().is_none_or(|last| last.role != "assistant") {
            self.messages.push(Message::assistant(""));
        }
        self.messages.last_mut().expect("there is a turn")
    }

    pub fn push_call(&mut self, call: ToolCall) {
        self.called.insert(call.id.clone(), call.name.clone());
        self.assistant_turn().tool_calls.push(call);
    }

    /// Adds a call's result. Some templates show the tool's name, which only the call has.
    pub fn push_result(&mut self, call_id: &str, content: Message) -> ApiResult<()> {
        let name = self.called.get(call_id).ok_or_else(|| {
            ApiError::invalid(format!(
                "a tool's result is for {call_id:?}, which no call before it has"
            ))
        })?;
        if name.len() > MAX_NAME_BYTES {
            return Err(ApiError::invalid(format!(
                "a tool's name may have {MAX_NAME_BYTES} bytes"
            )));
        }
        let mut result = Message::tool(&ToolCall::new(call_id, name, Json::Null), "");
        result.append("", content);
        self.messages.push(result);
        Ok(())
    }

    pub fn change(&mut self, change: impl FnOnce(ChatOptions) -> ChatOptions) {
        self.options = change(std::mem::take(&mut self.options));
    }

    /// If the last message is the assistant's, makes it the start of the answer.
    pub fn continue_last_message(&mut self) -> ApiResult<()> {
        match self.messages.pop_if(|last| last.role == "assistant") {
            Some(last) if !last.tool_calls.is_empty() => {
                return Err(ApiError::of_parameter(
                    "messages",
                    "ends with a call that has no result",
                ));
            }
            Some(last) if last.images().next().is_some() => {
                return Err(ApiError::of_parameter("messages", "starts the answer with an image"));
            }
            Some(last) if !last.content.is_empty() => self.change(|it| it.prefill(last.content)),
            _ => {}
        }
        Ok(())
    }

    /// Drops the reasoning that has `turns` or more of the user's messages after it.
    pub fn keep_reasoning(&mut self, turns: usize) {
        let mut later = 0;
        for message in self.messages.iter_mut().rev() {
            later += usize::from(message.role == "user");
            if later >= turns {
                message.reasoning.clear();
            }
        }
    }

    /// A level means nothing to a template that has none. Tools may choose another template, so
    /// they are offered first.
    pub fn read_effort(
        &mut self,
        model: &ServedModel,
        fields: &mut Fields,
        key: &str,
    ) -> ApiResult<()> {
        match fields.optional::<String>(key)? {
            Some(level) if level == "none" => self.change(|options| options.thinking(false)),
            Some(level) if model.tokenizer.has_reasoning_effort(&self.options) => {
                self.change(|options| options.reasoning_effort(level));
            }
            _ => {}
        }
        Ok(())
    }

    pub fn set_format(&mut self, format: Option<OutputFormat>) {
        if let Some(format) = format {
            self.change(|options| options.output_format(format));
        }
    }

    pub fn offer(&mut self, tools: Vec<Json>, choice: ToolChoice, is_parallel: bool) {
        self.allows_parallel_calls = is_parallel;
        self.change(|options| options.tools(tools).tool_choice(choice).parallel_calls(is_parallel));
    }

    /// Offers tools as `tool_choice` and `parallel_tool_calls` say, in either API of OpenAI.
    pub fn offer_as_openai(&mut self, mut tools: Vec<Json>, fields: &mut Fields) -> ApiResult<()> {
        const KEY: &str = "tool_choice";
        // Chat nests what Responses has at the top.
        let name =
            |tool: &Json| tool.get("function").unwrap_or(tool)["name"].as_str().map(str::to_owned);
        let is_parallel = fields.optional("parallel_tool_calls")?.unwrap_or(true);
        let mut given = fields.optional(KEY)?.unwrap_or(json!("auto"));
        if given["type"] == "allowed_tools" {
            let allowed = given.get("allowed_tools").unwrap_or(&given);
            let listed = allowed["tools"].as_array().into_iter().flatten();
            let names = HashSet::<String>::from_iter(listed.filter_map(name));
            tools.retain(|tool| name(tool).is_some_and(|name| names.contains(&name)));
            given = allowed["mode"].clone();
        }
        let choice = match (given.as_str(), name(&given)) {
            (Some("none"), _) => return Ok(()),
            (Some("auto"), _) => ToolChoice::Auto,
            (Some("required"), _) => ToolChoice::Required,
            (_, Some(name)) if given["type"] == "function" => ToolChoice::Function(name),
            _ => {
                let complaint = "is not none, auto, required, a function or allowed_tools";
                return Err(fields.error(KEY, complaint));
            }
        };
        self.offer(tools, choice, is_parallel);
        Ok(())
    }

    /// Agents send system messages between turns, and several messages of the user in a row. If
    /// the template refuses or drops those, it gets each such run as one message of the user.
    pub fn encode(&self, model: &ServedModel) -> ApiResult<Prompt> {
        let Some((first, later)) = self.messages.split_first() else {
            return Err(ApiError::invalid("the request has no message"));
        };
        self.check_size()?;
        let encode = |messages| match &model.images {
            Some(it) => it.projector().encode_chat(&model.tokenizer, messages, &self.options),
            None => model.tokenizer.encode_chat(messages, &self.options).map(Prompt::from),
        };
        let as_given = encode(&self.messages);
        let late_system = later.iter().rfind(|message| message.role == "system");
        let is_whole = match (&as_given, late_system) {
            (Ok(prompt), Some(message)) => {
                let line = message.content.trim().lines().next().unwrap_or_default();
                model.tokenizer.decode(&prompt.tokens)?.contains(line)
            }
            (outcome, _) => outcome.is_ok(),
        };
        if is_whole {
            return Ok(as_given?);
        }
        let mut joined = vec![first.clone()];
        for mut message in later.iter().cloned() {
            if message.role == "system" {
                message.role = "user".into();
            }
            push_joining(&mut joined, message, "user");
        }
        Ok(if joined == self.messages { as_given? } else { encode(&joined)? })
    }

    fn check_size(&self) -> ApiResult<()> {
        let images = self.messages.iter().flat_map(Message::images);
        let lens = Vec::from_iter(images.map(|image| image.bytes().len()));
        if lens.len() > MAX_IMAGES {
            return Err(ApiError::invalid(format!("a request may have {MAX_IMAGES} images")));
        }
        // Base64 has 4 bytes for 3, and some writers add line breaks or escapes.
        match self.body_len.saturating_sub(lens.iter().sum::<usize>() * 7 / 5) > MAX_TEXT_BYTES {
            true => Err(too_large("the body without its images", MAX_TEXT_BYTES)),
            false => Ok(()),
        }
    }
}

/// Adds a message, or only its content if both it and the last one have this role.
fn push_joining(messages: &mut Vec<Message>, message: Message, role: &str) {
    match messages.last_mut() {
        Some(last) if last.role == role && message.role == role => {
            last.append("\n\n", message);
        }
        _ => messages.push(message),
    }
}

/// A tool as templates take it, from an object that has its schema at `schema_key`.
pub fn read_function(mut fields: Fields, schema_key: &str) -> ApiResult<Json> {
    let mut function = json!({"name": fields.required::<String>("name")?});
    let mut description = fields.optional::<String>("description")?;
    for example in fields.or_default::<Vec<Json>>("input_examples")? {
        *description.get_or_insert_default() += &format!("\nExample input: {example}");
    }
    if let Some(description) = description {
        function["description"] = description.into();
    }
    if let Some(schema) = fields.optional::<Map<String, Json>>(schema_key)? {
        function["parameters"] = schema.into();
    }
    if fields.or_default("strict")? {
        function["strict"] = true.into();
    }
    Ok(json!({"type": "function", "function": function}))
}

/// The format in the object at `key`, or else the `regex` beside it, as SGLang takes one.
pub fn read_format(fields: &mut Fields, key: &str) -> ApiResult<Option<OutputFormat>> {
    let regex = fields.optional("regex")?.map(OutputFormat::Regex);
    let is_given = !fields.peek(key).is_null();
    let mut format = fields.object(key)?;
    let kind = if is_given { format.required("type")? } else { "text".to_owned() };
    // Chat nests what the other APIs have at the top.
    if format.peek("json_schema").is_object() {
        format = format.object("json_schema")?;
    }
    let schema = match kind.as_str() {
        "text" => return Ok(regex),
        _ if regex.is_some() => {
            return Err(fields.error("regex", format!("cannot go with `{key}`")));
        }
        "json_schema" => format.required("schema")?,
        "json_object" => format.optional("schema")?.unwrap_or(json!({"type": "object"})),
        _ => return Err(format.error("type", "is not text, json_object or json_schema")),
    };
    Ok(Some(OutputFormat::JsonSchema(schema)))
}
