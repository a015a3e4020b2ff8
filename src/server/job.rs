//! The one request for text that every API is translated into, and the parameters that they share.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use serde_json::{Map, Value as Json, json};

use super::error::{ApiError, ApiResult};
use super::fields::{Fields, NEEDS_GRAMMAR};
use super::options::ServedModel;
use crate::llm::{Request, Sampling};
use crate::tokenizer::{ChatOptions, EncodeOptions, Message};

pub const MAX_CHOICES: usize = 16;
pub const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOPS: usize = 32;
const MAX_STOP_BYTES: usize = 256;
const MAX_BIASES: usize = 1024;

pub struct Job {
    pub prompts: Vec<Vec<u32>>,
    /// The choices for each prompt.
    pub n: usize,
    /// What the prompt was rendered with. Without it, the answer continues the prompt's text.
    pub chat: Option<ChatOptions>,
    pub is_streamed: bool,
    pub max_tokens: Option<usize>,
    pub max_reasoning_tokens: Option<usize>,
    pub ends_after_call: bool,
    pub stop: Vec<String>,
    pub logprobs: Option<usize>,
    sampling: Sampling,
    presence_penalty: f32,
    frequency_penalty: f32,
    logit_bias: Vec<(u32, f32)>,
    ignores_eos: bool,
}

impl Job {
    /// Reads the parameters that have one name in all APIs.
    pub fn read(model: &ServedModel, fields: &mut Fields) -> ApiResult<Self> {
        fields.skip(&["model", "user", "metadata", "service_tier", "safety_identifier", "store"]);
        fields.skip(&["prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"]);
        // Switches of other servers, whose defaults `sglang-router` writes into every request.
        for key in ["cache_prompt", "separate_reasoning", "stream_reasoning", "skip_special_tokens"]
        {
            fields.only(key, true)?;
        }
        for key in ["continue_final_message", "no_stop_trim", "return_hidden_states"] {
            fields.only(key, false)?;
        }
        fields.only("priority", 0)?;
        let biases: BTreeMap<u32, f32> = fields.or_default("logit_bias")?;
        if biases.len() > MAX_BIASES || biases.values().any(|bias| bias.abs() > 100.0) {
            let complaint = format!("may have {MAX_BIASES} entries, each from -100 to 100");
            return Err(fields.error("logit_bias", complaint));
        }
        Ok(Self {
            prompts: Vec::new(),
            n: 1,
            chat: None,
            is_streamed: fields.or_default("stream")?,
            max_tokens: None,
            max_reasoning_tokens: None,
            ends_after_call: false,
            stop: Vec::new(),
            logprobs: None,
            sampling: read_sampling(model, fields)?,
            presence_penalty: fields.within("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            frequency_penalty: fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            logit_bias: biases.into_iter().collect(),
            ignores_eos: fields.or_default("ignore_eos")?,
        })
    }

    pub fn read_max_tokens(&mut self, fields: &mut Fields, key: &str) -> ApiResult<()> {
        self.max_tokens = fields.within(key, 1..=u32::MAX as usize)?.or(self.max_tokens);
        Ok(())
    }

    pub fn read_stop(&mut self, fields: &mut Fields, key: &str) -> ApiResult<()> {
        self.stop = match fields.peek(key).is_string() {
            true => vec![fields.required(key)?],
            false => fields.or_default(key)?,
        };
        let fits = |stop: &String| (1..=MAX_STOP_BYTES).contains(&stop.len());
        if self.stop.len() > MAX_STOPS || !self.stop.iter().all(fits) {
            let complaint = format!("may have {MAX_STOPS} strings of 1 to {MAX_STOP_BYTES} bytes");
            return Err(fields.error(key, complaint));
        }
        Ok(())
    }

    /// Makes the conversation the prompt.
    pub fn ask(&mut self, model: &ServedModel, conversation: Conversation) -> ApiResult<()> {
        self.prompts = vec![conversation.encode(model)?];
        self.ends_after_call = !conversation.allows_parallel_calls;
        self.chat = Some(conversation.options);
        Ok(())
    }

    /// What the engine is asked for one choice.
    pub fn request(&self, model: &ServedModel, choice: usize, tenant: u64) -> Request {
        let mut request = Request::generate(self.prompts[choice / self.n].clone());
        request.sampling = self.sampling.clone();
        request.sampling.seed = self.sampling.seed.wrapping_add((choice % self.n) as u64);
        request.max_tokens = self.max_tokens;
        request.end_tokens = self.end_tokens(model).to_vec();
        request.presence_penalty = self.presence_penalty;
        request.frequency_penalty = self.frequency_penalty;
        request.logit_bias.clone_from(&self.logit_bias);
        request.logprobs = self.logprobs;
        request.tenant = tenant;
        request
    }

    pub fn end_tokens<'a>(&self, model: &'a ServedModel) -> &'a [u32] {
        if self.ignores_eos { &[] } else { model.tokenizer.end_tokens() }
    }
}

fn read_sampling(model: &ServedModel, fields: &mut Fields) -> ApiResult<Sampling> {
    let mut to = model.sampling.clone();
    let seed = match fields.peek("seed").is_u64() {
        true => fields.optional("seed")?,
        false => fields.optional("seed")?.map(i64::cast_unsigned),
    };
    to.seed = seed.or(model.seed).unwrap_or_else(random);

    let has_alias = !fields.peek("repetition_penalty").is_null();
    let penalty = if has_alias { "repetition_penalty" } else { "repeat_penalty" };
    for (key, field, range) in [
        (penalty, &mut to.repeat_penalty, 0.01..=100.0),
        ("top_p", &mut to.top_p, 0.0..=1.0),
        ("min_p", &mut to.min_p, 0.0..=1.0),
        ("temperature", &mut to.temperature, 0.0..=100.0),
    ] {
        *field = fields.within(key, range)?.unwrap_or(*field);
    }
    // Other servers take -1 for no limit.
    if let Some(count) = fields.within("top_k", -1..=i32::MAX)? {
        to.top_k = count.try_into().unwrap_or(0);
    }
    Ok(to)
}

pub fn random() -> u64 {
    RandomState::new().hash_one(())
}

/// The texts at `key`: a string, a list of token ids, or a list of either.
pub fn read_texts(
    model: &ServedModel,
    fields: &mut Fields,
    key: &str,
    options: EncodeOptions,
    most: usize,
) -> ApiResult<Vec<Vec<u32>>> {
    let texts = match fields.required(key)? {
        Json::Array(texts) if !texts.first().is_some_and(Json::is_number) => texts,
        text => vec![text],
    };
    if !(1..=most).contains(&texts.len()) {
        return Err(fields.error(key, format!("must have 1 to {most} texts")));
    }
    let encode = |text| match text {
        Json::String(text) => Ok(model.tokenizer.encode(&text, options)),
        ids => serde_json::from_value(ids)
            .map_err(|_| fields.error(key, "must hold strings or lists of token ids")),
    };
    texts.into_iter().map(encode).collect()
}

/// Messages, with what the template is given beside them.
pub struct Conversation {
    pub messages: Vec<Message>,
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
        Ok(Self { messages: Vec::new(), options, allows_parallel_calls: true })
    }

    /// Many templates know no `developer`, and take only one `system` message.
    pub fn push(&mut self, mut message: Message) {
        if message.role == "developer" {
            message.role = "system".into();
        }
        match self.messages.last_mut() {
            Some(last) if last.role == "system" && message.role == "system" => {
                last.content += &format!("\n\n{}", message.content);
            }
            _ => self.messages.push(message),
        }
    }

    /// Adds a call's result. Some templates show the tool's name, which only the call has.
    pub fn push_result(&mut self, call_id: &str, content: String) -> ApiResult<()> {
        let mut calls = self.messages.iter().rev().flat_map(|message| &message.tool_calls);
        let call = calls.find(|call| call.id == call_id).ok_or_else(|| {
            ApiError::invalid(format!(
                "a tool's result is for {call_id:?}, which no call before it has"
            ))
        })?;
        self.messages.push(Message::tool(call, content));
        Ok(())
    }

    pub fn change(&mut self, change: impl FnOnce(ChatOptions) -> ChatOptions) {
        self.options = change(std::mem::take(&mut self.options));
    }

    pub fn read_effort(&mut self, fields: &mut Fields, key: &str) -> ApiResult<()> {
        match fields.optional::<String>(key)? {
            Some(level) if level == "none" => self.change(|options| options.thinking(false)),
            Some(level) => self.change(|options| options.reasoning_effort(level)),
            None => {}
        }
        Ok(())
    }

    /// Offers the tools if the choice at `key` is `auto`, and leaves them out if it is `none`.
    pub fn offer(&mut self, tools: Vec<Json>, fields: &mut Fields, key: &str) -> ApiResult<()> {
        match fields.optional(key)?.unwrap_or(json!("auto")).as_str() {
            Some("auto") => self.change(|options| options.tools(tools)),
            Some("none") => {}
            _ => {
                return Err(
                    fields.error(key, format!("is not auto or none, so it {NEEDS_GRAMMAR}"))
                );
            }
        }
        Ok(())
    }

    pub fn encode(&self, model: &ServedModel) -> ApiResult<Vec<u32>> {
        if self.messages.is_empty() {
            return Err(ApiError::invalid("the request has no message"));
        }
        Ok(model.tokenizer.encode_chat(&self.messages, &self.options)?)
    }
}

/// A tool as templates take it, from an object that has its schema at `schema_key`.
pub fn read_function(mut fields: Fields, schema_key: &str) -> ApiResult<Json> {
    if fields.or_default("strict")? {
        return Err(fields.error("strict", NEEDS_GRAMMAR));
    }
    let mut function = json!({"name": fields.required::<String>("name")?});
    if let Some(description) = fields.optional::<String>("description")? {
        function["description"] = description.into();
    }
    if let Some(schema) = fields.optional::<Map<String, Json>>(schema_key)? {
        function["parameters"] = schema.into();
    }
    Ok(json!({"type": "function", "function": function}))
}

/// Refuses any format of the answer but text.
pub fn read_format(fields: &mut Fields, key: &str) -> ApiResult<()> {
    match fields.optional::<Json>(key)? {
        Some(format) if format["type"] != "text" => Err(fields.error(key, NEEDS_GRAMMAR)),
        _ => Ok(()),
    }
}
