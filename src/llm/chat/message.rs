//! Messages and tool calls, in the JSON form of transformers and of OpenAI's API.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json, json};

use super::image::Image;

type Object = Map<String, Json>;

/// The keys under which templates look for a message's reasoning, the usual one first.
pub(super) const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// One turn of a conversation.
///
/// A message that is read from JSON keeps that JSON. A template gets it as it was, with any other
/// keys and with null or listed content, except for the fields that were changed since. In JSON,
/// an image is a part `{"type": "image_url", "image_url": {"url": "data:..."}}` of the content.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "Object", into = "Object")]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant`, `tool`, or another role that the template knows.
    pub role: String,
    /// What is said. Of listed content it is each part on a new line: its text, or else its JSON.
    pub content: String,
    /// What the model thought before it answered: `reasoning_content`, `thinking` or `reasoning`.
    pub reasoning: String,
    /// The tools that the model calls.
    pub tool_calls: Vec<ToolCall>,
    /// In a tool's result, the call that it answers.
    pub tool_call_id: Option<String>,
    /// The name of the tool, or of the speaker.
    pub name: Option<String>,
    /// Each with the number of bytes of the content that come before it, in that order.
    images: Vec<(usize, Image)>,
    source: Object,
}

/// A model's request to run a tool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Json", into = "Json")]
#[non_exhaustive]
pub struct ToolCall {
    /// What the result refers to. It may be empty.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// An object. A string that holds one, as OpenAI's API has it, is read as that object.
    pub arguments: Json,
}

/// A piece of an answer. The pieces of one kind add up to that field of the [`Message`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// More of what the model thinks.
    Reasoning(String),
    /// More of what it says.
    Content(String),
    /// A whole call. If the model gave it no id, it has one of nine letters and digits.
    ToolCall(ToolCall),
}

impl Message {
    /// A message in any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            content: content.into(),
            reasoning: String::new(),
            tool_calls: Vec::new(),
            tool_call_id: None,
            name: None,
            images: Vec::new(),
            source: Object::new(),
        }
    }

    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// What the model answered.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// The result of a call.
    pub fn tool(call: &ToolCall, content: impl Into<String>) -> Self {
        Self {
            tool_call_id: Some(call.id.clone()).filter(|id| !id.is_empty()),
            name: Some(call.name.clone()),
            ..Self::new("tool", content)
        }
    }

    /// The message with one more image before its text, which is where models expect it.
    pub fn with_image(mut self, image: Image) -> Self {
        self.images.insert(self.images.partition_point(|(at, _)| *at == 0), (0, image));
        self
    }

    /// Adds an image after the content so far. What is added to the content later follows it.
    pub fn push_image(&mut self, image: Image) {
        self.images.push((self.content.len(), image));
    }

    /// Adds the content and the images of `other`. `separator` goes between two texts.
    pub fn append(&mut self, separator: &str, other: Self) {
        let ends_with_text = self.content.len() > self.images.last().map_or(0, |(at, _)| *at);
        if ends_with_text && other.images.first().is_none_or(|(at, _)| *at > 0) {
            self.content += separator;
        }
        let start = self.content.len();
        self.images.extend(other.images.into_iter().map(|(at, image)| (start + at, image)));
        self.content += &other.content;
    }

    /// Its images, in their order.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.images.iter().map(|(_, image)| image)
    }

    /// Each image with the text before it, and then the rest of the text.
    pub(super) fn pieces(&self) -> impl Iterator<Item = (&str, Option<&Image>)> {
        let images = self.images.iter().map(|(at, image)| (*at, Some(image)));
        images.chain([(usize::MAX, None)]).scan(0, |done, (at, image)| {
            // The content may have been changed since.
            let end = self.content.floor_char_boundary(at).max(*done);
            Some((&self.content[std::mem::replace(done, end)..end], image))
        })
    }

    /// The source, with each field that differs from it written over it.
    pub(super) fn to_json(&self, reasoning_key: &str) -> Object {
        let old = Self::read(&self.source).ok();
        let blank = Self::new("", "");
        let (is_new, old) = (old.is_none(), old.as_ref().unwrap_or(&blank));
        let mut json = self.source.clone();
        let mut write = |key: &str, value: Option<Json>| match value {
            Some(value) => json.insert(key.into(), value),
            None => json.shift_remove(key),
        };
        if is_new || self.role != old.role {
            write("role", Some(json!(self.role)));
        }
        if is_new || self.content != old.content || !self.images.is_empty() {
            write("content", Some(json!(self.content)));
        }
        if self.reasoning != old.reasoning {
            for key in REASONING_KEYS {
                let is_wanted = key == reasoning_key && !self.reasoning.is_empty();
                write(key, is_wanted.then(|| json!(self.reasoning)));
            }
        }
        if self.tool_calls != old.tool_calls {
            write("tool_calls", (!self.tool_calls.is_empty()).then(|| json!(self.tool_calls)));
        }
        if self.tool_call_id != old.tool_call_id {
            write("tool_call_id", self.tool_call_id.clone().map(Json::from));
        }
        if self.name != old.name {
            write("name", self.name.clone().map(Json::from));
        }
        json
    }

    fn read(json: &Object) -> Result<Self, String> {
        let role = text_at(json, "role")?.ok_or("a message has no `role`")?;
        let mut message = Self::new(role, "");
        match json.get("content") {
            Some(Json::Array(parts)) => {
                let (thoughts, said): (Vec<_>, Vec<_>) =
                    parts.iter().partition(|part| part["thinking"].is_string());
                let text = |part: &Json, key| {
                    part[key]
                        .as_str()
                        .or(part.as_str())
                        .map_or_else(|| part.to_string(), String::from)
                };
                let lines = |parts: Vec<&Json>, key| {
                    Vec::from_iter(parts.iter().map(|part| text(part, key))).join("\n")
                };
                (message.content, message.reasoning) =
                    (lines(said, "text"), lines(thoughts, "thinking"));
            }
            Some(Json::String(text)) => message.content = text.clone(),
            None | Some(Json::Null) => {}
            // Some templates take a tool's result as data.
            Some(data) => message.content = data.to_string(),
        }
        for key in REASONING_KEYS.into_iter().rev() {
            if let Some(reasoning) = text_at(json, key)?.filter(|text| !text.is_empty()) {
                message.reasoning = reasoning;
            }
        }
        match json.get("tool_calls") {
            None | Some(Json::Null) => {}
            Some(Json::Array(calls)) => {
                let calls = calls.iter().cloned().map(ToolCall::try_from);
                message.tool_calls = calls.collect::<Result<_, _>>()?;
            }
            Some(_) => return Err("`tool_calls` is not a list".into()),
        }
        message.tool_call_id = text_at(json, "tool_call_id")?;
        message.name = text_at(json, "name")?;
        Ok(message)
    }
}

fn text_at(json: &Object, key: &str) -> Result<Option<String>, String> {
    match json.get(key) {
        None | Some(Json::Null) => Ok(None),
        Some(Json::String(text)) => Ok(Some(text.clone())),
        Some(_) => Err(format!("`{key}` is not a string")),
    }
}

/// Listed content as a message, if it has images in data URLs and nothing else but texts.
fn with_images(parts: &[Json]) -> Result<Option<Message>, String> {
    fn url(part: &Json) -> Option<&str> {
        part["image_url"]["url"].as_str().filter(|url| url.starts_with("data:"))
    }
    let is_known = |part| url(part).is_some() || part["text"].is_string();
    if !parts.iter().any(|part| url(part).is_some()) || !parts.iter().all(is_known) {
        return Ok(None);
    }
    let mut said = Message::user("");
    for part in parts {
        match url(part).map(|url| Image::from_data_url("an image of a message", url)) {
            Some(image) => said.push_image(image.map_err(|cause| cause.to_string())?),
            None => said.append("\n", Message::user(part["text"].as_str().unwrap_or_default())),
        }
    }
    Ok(Some(said))
}

impl TryFrom<Object> for Message {
    type Error = String;

    fn try_from(mut source: Object) -> Result<Self, String> {
        let said = source.get("content").and_then(Json::as_array).map(|it| with_images(it));
        let said = said.transpose()?.flatten();
        if let Some(said) = &said {
            source["content"] = said.content.as_str().into();
        }
        let images = said.map(|said| said.images).unwrap_or_default();
        Self::read(&source).map(|message| Self { source, images, ..message })
    }
}

impl From<Message> for Object {
    fn from(message: Message) -> Self {
        let mut json = message.to_json(REASONING_KEYS[0]);
        if !message.images.is_empty() {
            let parts = message.pieces().flat_map(|(text, image)| {
                let url = image.map(|image| json!({"url": image.to_data_url()}));
                let text = (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
                [text, url.map(|url| json!({"type": "image_url", "image_url": url}))]
            });
            json.insert("content".into(), parts.flatten().collect());
        }
        json
    }
}

impl PartialEq for Message {
    fn eq(&self, other: &Self) -> bool {
        self.to_json(REASONING_KEYS[0]) == other.to_json(REASONING_KEYS[0])
            && self.images == other.images
    }
}

impl Eq for Message {}

impl ToolCall {
    /// A call of the tool `name`.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: Json) -> Self {
        let held = arguments.as_str().and_then(|text| serde_json::from_str(text).ok());
        Self { id: id.into(), name: name.into(), arguments: held.map_or(arguments, Json::Object) }
    }
}

impl TryFrom<Json> for ToolCall {
    type Error = String;

    fn try_from(json: Json) -> Result<Self, String> {
        let call = json.as_object().ok_or("a tool call is not an object")?;
        let function = json["function"].as_object().unwrap_or(call);
        let name = text_at(function, "name")?.ok_or("a tool call has no `name`")?;
        let arguments = function.get("arguments").filter(|arguments| !arguments.is_null());
        let id = text_at(call, "id")?.unwrap_or_default();
        Ok(Self::new(id, name, arguments.cloned().unwrap_or(json!({}))))
    }
}

impl From<ToolCall> for Json {
    fn from(ToolCall { id, name, arguments }: ToolCall) -> Self {
        let function = json!({"name": name, "arguments": arguments});
        match id.is_empty() {
            true => json!({"type": "function", "function": function}),
            false => json!({"id": id, "type": "function", "function": function}),
        }
    }
}
